//! Who writes and reads each tensor of a run.
//!
//! ggml uses an address again once its tensor is dead, so a *root*, a tensor that owns its storage, is known here by the
//! step that starts it. Only roots that something outside the run can read need to be at ggml's address. The rest are
//! *private*: they are left to piebald's scheduler, which fuses them away, or drops them if a later step has found a
//! better way to the same result.

use std::collections::{BTreeMap, HashMap};

use super::window::Window;
use crate::snapshot::{Operand, Step};

/// Source `.1` of step `.0`.
#[derive(Clone, Copy, PartialEq)]
pub struct Read(pub usize, pub usize);

pub struct Flow<'a> {
    pub steps: Vec<&'a Step>,
    /// By step and source. There is none for what was stored before the run.
    origins: Vec<Vec<Option<Origin>>>,
    /// By step: the root that its result is in.
    homes: Vec<Option<usize>>,
    /// By step, if it starts a root.
    roots: Vec<Root>,
    /// By the address of one of llama.cpp's caches: the steps that compute on it.
    cache_users: HashMap<usize, Vec<usize>>,
}

#[derive(Clone, Copy, PartialEq)]
pub struct Origin {
    pub root: usize,
    /// The last step to write it before the read.
    pub writer: usize,
}

#[derive(Clone, Default)]
pub struct Root {
    /// Those of steps that compute.
    pub reads: Vec<Read>,
    pub views: Vec<usize>,
    /// The steps that change it in place.
    pub changes: Vec<usize>,
    /// Whether a later run may read it, through the views and ops that ggml's graph has.
    escapes: bool,
    /// Whether all of it has to be at its address, whatever the graph says.
    pub is_fixed: bool,
}

impl<'a> Flow<'a> {
    pub fn new(steps: Vec<&'a Step>, mut is_fixed: impl FnMut(usize) -> bool) -> Self {
        let mut roots = vec![Root::default(); steps.len()];
        let (mut origins, mut homes, mut cache_users) = (Vec::new(), Vec::new(), HashMap::<_, Vec<_>>::new());
        // By root: the uses of it and of its views that haven't been seen here.
        let mut unseen = vec![0; steps.len()];
        let mut by_address: HashMap<usize, Origin> = HashMap::new();
        let mut last_steps = BTreeMap::new();
        for (at, step) in steps.iter().enumerate() {
            let find =
                |operand: &Operand| by_address.get(&operand.root).copied().filter(|_| operand.root_is_result);
            let sources: Vec<_> = step.sources.iter().map(|source| source.as_ref().and_then(find)).collect();
            for (index, origin) in sources.iter().enumerate().filter_map(|(index, it)| Some((index, (*it)?)))
            {
                unseen[origin.root] -= 1;
                roots[origin.root].reads.extend(step.computes().then_some(Read(at, index)));
            }
            let home =
                if step.starts_a_root() { Some(at) } else { find(&step.result).map(|origin| origin.root) };
            if let Some(root) = home {
                unseen[root] += step.uses;
                roots[root].escapes |= step.uses == 0;
                if root == at {
                    roots[at].is_fixed = is_fixed(step.result.root);
                } else if step.computes() {
                    roots[root].changes.push(at);
                } else if step.is_metadata() {
                    roots[root].views.push(at);
                }
                if root == at || step.computes() {
                    by_address.insert(step.result.root, Origin { root, writer: at });
                }
            }
            let operands = step.sources.iter().flatten().chain([&step.result]);
            for cache in operands.filter(|operand| operand.is_cache && step.computes()) {
                cache_users.entry(cache.root).or_default().push(at);
            }
            last_steps.insert(step.device, at);
            origins.push(sources);
            homes.push(home);
        }
        // A callback that stops a graph at a node may read its sources too, as `llama-imatrix` does.
        for origin in last_steps.into_values().flat_map(|at| origins[at].iter().flatten()) {
            roots[origin.root].escapes = true;
        }
        roots.iter_mut().zip(unseen).for_each(|(root, unseen)| root.escapes |= unseen != 0);
        Self { steps, origins, homes, roots, cache_users }
    }

    pub fn root(&self, at: usize) -> &Root {
        &self.roots[at]
    }

    pub fn home(&self, at: usize) -> Option<usize> {
        self.homes[at]
    }

    /// Whether a step's result is never written to ggml's memory.
    pub fn is_private(&self, at: usize) -> bool {
        self.homes[at].is_some_and(|root| !self.roots[root].escapes && !self.roots[root].is_fixed)
    }

    pub fn operand(&self, read: Read) -> Option<&'a Operand> {
        self.steps[read.0].source(read.1)
    }

    pub fn window(&self, read: Read) -> Option<Window> {
        Window::of(self.operand(read)?).ok()
    }

    pub fn origin(&self, read: Read) -> Option<Origin> {
        *self.origins[read.0].get(read.1)?
    }

    pub fn cache_users(&self, cache: &Operand) -> &[usize] {
        self.cache_users.get(&cache.root).map_or(&[], Vec::as_slice)
    }

    /// The step of this `op` whose private result a read is a view of.
    pub fn writer(&self, read: Read, op: &str) -> Option<usize> {
        let Origin { root, writer } = self.origin(read)?;
        let (step, whole) = (self.steps[writer], &self.steps[root].result);
        let covers = Window::of(&step.result).is_ok_and(|window| window == Window::dense(whole.shape));
        (step.op == op && step.computes() && covers && self.is_private(root)).then_some(writer)
    }

    /// As [`writer`](Self::writer), if the read is of all of the result, in order and in any shape.
    pub fn producer(&self, read: Read, op: &str) -> Option<usize> {
        self.writer(read, op).filter(|_| self.is_whole(read))
    }

    /// Whether a read is of all of a root, in order and in any shape.
    pub fn is_whole(&self, read: Read) -> bool {
        let (Some(origin), Some(window)) = (self.origin(read), self.window(read)) else { return false };
        window == Window::dense(window.shape) && window.end() == self.steps[origin.root].result.elements()
    }

    /// The one read of a private root that nothing changes, if it takes all of it.
    pub fn only_read(&self, at: usize) -> Option<Read> {
        let &[read] = &self.roots[at].reads[..] else { return None };
        (self.is_private(at) && self.roots[at].changes.is_empty() && self.is_whole(read)).then_some(read)
    }

    /// The read itself, if doing it at the later step `now` gives the same values.
    pub fn still(&self, read: Read, now: usize) -> Option<Read> {
        let operand = self.operand(read)?;
        let is_changed = match self.origin(read).filter(|origin| self.is_private(origin.root)) {
            Some(origin) => self.roots[origin.root].changes.iter().any(|at| (read.0..now).contains(at)),
            None => (read.0..now).any(|at| {
                self.steps[at].computes() && !self.is_private(at) && self.steps[at].result.overlaps(operand)
            }),
        };
        (!is_changed).then_some(read)
    }
}
