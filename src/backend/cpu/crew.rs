//! What a running task has to work with: kernels, threads, and scratch memory for each thread.

use std::marker::PhantomData;
use std::ops::Range;
use std::slice;

use bytemuck::Pod;

use super::kernels::Kernels;
use super::pool::Pool;
use super::view::{At, View};

/// Scratch is dealt out in multiples of a cache line, counted in words.
const LINE: usize = 16;
/// Handing work to another thread costs about as much as this many element-wise operations.
const GRAIN: usize = 8192;

/// The workspace of a task, in words.
#[derive(Clone, Copy, Default)]
pub(super) struct Need {
    pub shared: usize,
    pub per_thread: usize,
}

impl Need {
    /// Room for [`take`] to cut out pieces of these lengths.
    pub fn new(shared: &[usize], per_thread: &[usize]) -> Self {
        let total = |pieces: &[usize]| pieces.iter().map(|words| words.next_multiple_of(LINE)).sum();
        Self { shared: total(shared), per_thread: total(per_thread) }
    }

    pub fn words(self, threads: usize) -> usize {
        self.shared + threads * self.per_thread
    }
}

/// Cuts `len` values from the front of some scratch. Their contents are arbitrary.
pub(super) fn take<'a, T: Pod>(scratch: &mut &'a mut [f32], len: usize) -> &'a mut [T] {
    let (piece, rest) =
        std::mem::take(scratch).split_at_mut((len * size_of::<T>()).div_ceil(4).next_multiple_of(LINE));
    *scratch = rest;
    bytemuck::cast_slice_mut(&mut bytemuck::cast_slice_mut::<_, u8>(piece)[..len * size_of::<T>()])
}

/// Piece number `index` of `0..len`, cut every `size`.
pub(super) fn piece(index: usize, size: usize, len: usize) -> Range<usize> {
    index * size..len.min((index + 1) * size)
}

/// Equal parts of a slice, for threads that know that they use different ones.
pub(super) struct Parts<'a> {
    address: usize,
    len: usize,
    count: usize,
    borrow: PhantomData<&'a mut [f32]>,
}

impl<'a> Parts<'a> {
    pub fn new(whole: &'a mut [f32], len: usize, count: usize) -> Self {
        Self { address: whole[..len * count].as_mut_ptr() as usize, len, count, borrow: PhantomData }
    }

    /// # Safety
    /// Nothing else may use this part while the result lives.
    pub unsafe fn get(&self, index: usize) -> &'a mut [f32] {
        // SAFETY: the same contract.
        unsafe { self.piece(index, 0..self.len) }
    }

    /// Some words of a part.
    ///
    /// # Safety
    /// Nothing else may use them while the result lives.
    pub unsafe fn piece(&self, index: usize, words: Range<usize>) -> &'a mut [f32] {
        assert!(index < self.count && words.start <= words.end && words.end <= self.len);
        let first = (self.address as *mut f32).wrapping_add(index * self.len + words.start);
        // SAFETY: the words are inside the borrowed slice, and the caller has them to itself.
        unsafe { slice::from_raw_parts_mut(first, words.len()) }
    }
}

pub(super) struct Crew<'a> {
    pub kernels: &'static dyn Kernels,
    pool: &'a Pool,
    scratch: Parts<'a>,
}

impl<'a> Crew<'a> {
    /// A crew, and the shared part of the workspace.
    pub fn new(
        kernels: &'static dyn Kernels,
        pool: &'a Pool,
        need: Need,
        workspace: &'a mut [f32],
    ) -> (Self, &'a mut [f32]) {
        let (shared, scratch) = workspace.split_at_mut(need.shared);
        (Self { kernels, pool, scratch: Parts::new(scratch, need.per_thread, pool.threads()) }, shared)
    }

    pub fn threads(&self) -> usize {
        self.pool.threads()
    }

    /// Calls `work` with each of `0..items` and the scratch of the thread that it runs on.
    pub fn each(&mut self, items: usize, work: impl Fn(usize, &mut [f32]) + Sync) {
        // SAFETY: no two calls at a time have the same thread number, and `&mut self` rules out nesting.
        self.pool.run(items, &|thread, item| work(item, unsafe { self.scratch.get(thread) }));
    }

    /// As [`each`](Self::each), and gives every item `len` words of `results` to fill.
    pub fn fill(
        &mut self,
        results: &mut [f32],
        len: usize,
        work: impl Fn(usize, &mut [f32], &mut [f32]) + Sync,
    ) {
        let items = results.len() / len;
        let results = Parts::new(results, len, items);
        // SAFETY: each item is run once.
        self.each(items, |item, scratch| work(item, unsafe { results.get(item) }, scratch));
    }

    /// As [`each`](Self::each), for items that take about `cost` element-wise operations. Cheap ones go in runs.
    pub fn each_small(&mut self, items: usize, cost: usize, work: impl Fn(usize, &mut [f32]) + Sync) {
        let run = GRAIN.div_ceil(cost);
        self.each(items.div_ceil(run), |index, scratch| {
            piece(index, run, items).for_each(|item| work(item, scratch))
        });
    }

    /// Calls `work` with the place and the values of each dense row of an output.
    pub fn rows<T: Pod>(&mut self, out: &View, cost: usize, work: impl Fn(At, &mut [T], &mut [f32]) + Sync) {
        self.each_small(out.rows(), cost, |row, scratch| {
            let at = out.at(row);
            // SAFETY: each row is visited once, and an output's rows don't overlap.
            work(at, bytemuck::cast_slice_mut(unsafe { out.bytes_mut(at, 0..out.row_bytes()) }), scratch);
        });
    }
}
