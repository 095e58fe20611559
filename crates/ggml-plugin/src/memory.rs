//! What lies behind the addresses that ggml is given.
//!
//! They are made up and never used twice, so an address alone names a place, even in a cache key. A buffer
//! starts as one block of bytes. If it turns out to hold matrices, it is replaced by a tensor for each of
//! its tenants, so that they can be repacked, converted and cut.
//!
//! ggml usually announces all of a buffer's tenants before it uses any. Its RPC server doesn't: there a weight is first
//! seen when its contents come.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use piebald::io::SliceCache;
use piebald::{Context, DeviceId, Error, PlaceOptions, Result, SplitMode, Tensor, TensorSpec};

use crate::region::{Region, zeroed};
use crate::weights::{self, Tenant};

pub const ALIGNMENT: usize = 256;
/// Above any real address, so that using one as a pointer faults.
const FIRST_ADDRESS: usize = 1 << 54;
/// Below the addresses that ggml's tensor-parallel backend makes up.
const ADDRESS_LIMIT: usize = 1 << 60;
/// Unannounced weights wait in main memory until there is this much, as a card rounds each allocation up to 2 MiB.
const BATCH_BYTES: usize = 256 << 20;

pub struct Memory {
    context: Context,
    cache: Option<Arc<SliceCache>>,
    /// The cache's misses and hits that have been logged.
    reported: [usize; 2],
    next_address: usize,
    /// By address.
    buffers: BTreeMap<usize, Buffer>,
    /// By address.
    regions: BTreeMap<usize, Region>,
}

struct Buffer {
    len: usize,
    device: DeviceId,
    options: PlaceOptions,
    form: Form,
    /// The tenants that have no storage of their own yet.
    waiting: Vec<Tenant>,
    /// The contents of some of those, by address.
    arrivals: Vec<(usize, Vec<u8>)>,
    /// The bytes that no tenant has been announced for.
    vacant: usize,
    /// Whether its tensors were placed one by one, not by a graph allocator that reuses their memory.
    is_static: bool,
}

/// How a buffer is stored.
#[derive(Clone, Copy, PartialEq)]
enum Form {
    /// It hasn't been used, so its block can still be replaced.
    Undecided,
    Block,
    /// Each tenant has a tensor of its own.
    Tenants,
}

impl Memory {
    pub fn new(context: Context, cache: Option<SliceCache>) -> Self {
        let cache = cache.map(Arc::new);
        Self {
            context,
            cache,
            reported: [0; 2],
            next_address: FIRST_ADDRESS,
            buffers: BTreeMap::new(),
            regions: BTreeMap::new(),
        }
    }

    /// Logs what has been converted since the last call.
    pub fn report_conversions(&mut self) {
        let totals = self.cache.as_ref().map_or([0; 2], |cache| [cache.misses(), cache.hits()]);
        let [misses, hits] = [0, 1].map(|index| totals[index] - self.reported[index]);
        if misses + hits > 0 {
            tracing::info!("converted {misses} tensors, and found {hits} in the cache");
        }
        self.reported = totals;
    }

    /// Gives a new buffer's address. `options` say how any matrices in it are to be stored.
    pub fn allocate(
        &mut self,
        device: DeviceId,
        len: usize,
        options: PlaceOptions,
        holds_matrices: bool,
    ) -> Result<usize> {
        let base = self.next_address;
        let Some(end) = base.checked_add(len).filter(|&end| end < ADDRESS_LIMIT) else {
            return Err(Error::Invalid(format!("a buffer of {len} bytes is too large")));
        };
        // Matrices that are converted may fit where the buffer wouldn't. If not, announcing the last one fails.
        let is_converted = holds_matrices && options.slice_types.iter().any(Option::is_some);
        let form =
            if options.mode == SplitMode::Row || is_converted { Form::Tenants } else { Form::Undecided };
        if form == Form::Undecided {
            let spec = weights::bytes_spec("buffer", base, len, device);
            let tensor = self.context.allocate(std::slice::from_ref(&spec))?.get(&spec.name)?.clone();
            self.regions.insert(base, Region::new(len, tensor, None, None));
        }
        self.next_address = (end + 1).next_multiple_of(ALIGNMENT);
        let (waiting, arrivals) = Default::default();
        let buffer = Buffer { len, device, options, form, waiting, arrivals, vacant: len, is_static: false };
        self.buffers.insert(base, buffer);
        Ok(base)
    }

    /// Gives the addresses that it had.
    pub fn free(&mut self, base: usize) -> Range<usize> {
        let addresses = base..base + self.buffers.remove(&base).map_or(0, |buffer| buffer.len);
        self.regions.retain(|address, _| !addresses.contains(address));
        addresses
    }

    /// Notes a tensor that is placed for good. The one that fills the buffer has storage allocated for all.
    pub fn admit(&mut self, tenant: Tenant) -> Result<()> {
        let (base, buffer) = self.buffer_at(tenant.address)?;
        buffer.is_static = true;
        if buffer.form == Form::Block {
            return Ok(());
        }
        buffer.vacant = buffer.vacant.saturating_sub(tenant.len.next_multiple_of(ALIGNMENT));
        buffer.waiting.push(tenant);
        if buffer.vacant > 0 {
            return Ok(());
        }
        if buffer.waiting.iter().any(|tenant| tenant.is_matrix(&buffer.options)) {
            self.give_up_block(base)?;
        }
        self.settle(base)
    }

    /// Notes a tensor that is about to be written.
    pub fn expect(&mut self, tenant: Tenant) -> Result<()> {
        if tenant.is_weight() {
            self.give_up_block(tenant.address)?;
        }
        let is_housed = self.regions.contains_key(&tenant.address);
        let (_, buffer) = self.buffer_at(tenant.address)?;
        let is_known = is_housed || buffer.waiting.iter().any(|other| other.address == tenant.address);
        if buffer.form == Form::Tenants && !is_known {
            buffer.waiting.push(tenant);
        }
        Ok(())
    }

    fn give_up_block(&mut self, address: usize) -> Result<()> {
        let (base, buffer) = self.buffer_at(address)?;
        if buffer.form == Form::Undecided {
            buffer.form = Form::Tenants;
            self.regions.remove(&base);
        }
        Ok(())
    }

    /// Readies the buffer at `address` for use.
    fn settle(&mut self, address: usize) -> Result<()> {
        let (_, buffer) = self.buffer_at(address)?;
        if buffer.form == Form::Undecided {
            (buffer.form, buffer.waiting) = (Form::Block, Vec::new());
        }
        if buffer.waiting.is_empty() {
            return Ok(());
        }
        let (tenants, arrivals) = (std::mem::take(&mut buffer.waiting), std::mem::take(&mut buffer.arrivals));
        let (options, main) = (buffer.options.clone(), buffer.device);
        let tensors = self.context.allocate(&weights::plan(&self.context, &tenants, &options, main)?)?;
        for (tenant, tensor) in tenants.iter().zip(&tensors) {
            let region = Region::new(tenant.len, tensor.clone(), tenant.dtype, self.cache.as_ref());
            self.regions.insert(tenant.address, region);
        }
        arrivals.into_iter().try_for_each(|(address, bytes)| self.write(address, &bytes))
    }

    fn buffer_at(&mut self, address: usize) -> Result<(usize, &mut Buffer)> {
        let last = self.buffers.range_mut(..=address).next_back();
        let found = last.filter(|(base, buffer)| address < *base + buffer.len);
        found.map(|(&base, buffer)| (base, buffer)).ok_or_else(stranger)
    }

    /// The region that holds `len` bytes at `address`, and their range in it.
    fn region_at(&mut self, address: usize, len: usize) -> Result<(&mut Region, Range<usize>)> {
        self.settle(address)?;
        let (&start, region) = self.regions.range_mut(..=address).next_back().ok_or_else(stranger)?;
        let range = address - start..(address - start).saturating_add(len);
        if range.end > region.len { Err(stranger()) } else { Ok((region, range)) }
    }

    /// The tensor that holds an address, with all that was written to it in place, and the offset in it.
    pub fn locate(&mut self, address: usize) -> Result<(&Tensor, usize)> {
        let (region, range) = self.region_at(address, 1)?;
        region.upload_assembly()?;
        Ok((&region.tensor, range.start))
    }

    /// The matrix that starts at an address, if one does.
    pub fn matrix_at(&self, address: usize) -> Option<&TensorSpec> {
        self.regions.get(&address).filter(|region| region.is_matrix()).map(|region| region.tensor.spec())
    }

    /// The device that holds an address as plain bytes, if one does.
    pub fn device_of_bytes(&mut self, address: usize) -> Option<DeviceId> {
        let (region, _) = self.region_at(address, 1).ok()?;
        (!region.is_matrix()).then(|| region.tensor.parts()[0].device)
    }

    pub fn is_static(&mut self, address: usize) -> bool {
        self.buffer_at(address).is_ok_and(|(_, buffer)| buffer.is_static)
    }

    pub fn write(&mut self, address: usize, bytes: &[u8]) -> Result<()> {
        let (_, buffer) = self.buffer_at(address)?;
        let is_whole = |tenant: &Tenant| (tenant.address, tenant.len) == (address, bytes.len());
        let held: usize = buffer.arrivals.iter().map(|(_, bytes)| bytes.len()).sum();
        if buffer.form == Form::Tenants
            && held + bytes.len() < BATCH_BYTES
            && buffer.waiting.iter().any(is_whole)
        {
            let mut contents = zeroed(bytes.len())?;
            contents.copy_from_slice(bytes);
            buffer.arrivals.push((address, contents));
            return Ok(());
        }
        let (region, range) = self.region_at(address, bytes.len())?;
        region.write(range, bytes)
    }

    pub fn fill(&mut self, address: usize, len: usize, value: u8) -> Result<()> {
        let (region, range) = self.region_at(address, len)?;
        region.fill(range, value)
    }

    pub fn clear(&mut self, base: usize, value: u8) -> Result<()> {
        self.settle(base)?;
        let len = self.buffer_at(base)?.1.len;
        self.regions.range_mut(base..base + len).try_for_each(|(_, region)| region.fill(0..region.len, value))
    }

    pub fn read(&mut self, address: usize, bytes: &mut [u8]) -> Result<()> {
        let (region, range) = self.region_at(address, bytes.len())?;
        region.read(range, bytes)
    }
}

fn stranger() -> Error {
    Error::Invalid("a tensor lies outside the buffers of the PIEBALD devices".into())
}
