//! Tensor-core instructions: `mma`, and the moves of 8×8 matrices of 16-bit elements.
//!
//! Every fragment is built from one tile: a register holds 8 lines of 128 bits across the warp, and lane
//! `4 * line + quarter` has one quarter of a line. A line runs along k in A and B, and along n in C and D.

use super::decoder::{Decoded, Decoder, whole_warp};
use super::format;
use super::transfer::Access;
use super::types::Type;
use crate::error::finding;
use crate::exec::{Action, Control, LANES, Machine, Outcome, Products, Row, RowId, Slot, Step, Warp};
use crate::ptx::Space;

pub fn decode(d: &mut Decoder) -> Decoded<Action> {
    d.require(&["sync"])?;
    d.require(&["aligned"])?;
    let step = match d.name() {
        "mma" => Product::decode(d).map(|product| {
            d.products = Some(Box::new(product.multiply_adds()));
            whole_warp(move |warp| product.run(warp))
        }),
        "movmatrix" => {
            d.require(&["m8n8"]).and(d.require(&["trans"])).and(d.require(&["b16"]))?;
            let (result, source) = (d.destination()?.low, d.source(1)?.low);
            Ok(whole_warp(move |warp| warp.set_row(result, transposed(warp.row(source)))))
        }
        _ => Tiles::decode(d).map(|tiles| tiles.step(d)),
    };
    Ok(Control::Aligned(step?).into())
}

fn rows(slots: Vec<Slot>) -> Vec<RowId> {
    slots.iter().map(|slot| slot.low).collect()
}

#[inline(always)]
pub fn transposed(tile: &Row) -> Row {
    let element = |line: usize, column: usize| tile.0[line * 4 + column / 2] >> (column % 2 * 16) & 0xffff;
    Row::from_fn(|lane| element(lane % 4 * 2, lane / 4) | element(lane % 4 * 2 + 1, lane / 4) << 16)
}

/// `ldmatrix` or `stmatrix`. Lane `8 * tile + line` gives the address of that line.
pub struct Tiles {
    pub access: Access,
    pub registers: Vec<RowId>,
    pub transpose: bool,
    /// On sm_75, even the lanes that give no line must hold a valid address.
    pub checks_spare_lanes: bool,
}

impl Tiles {
    pub fn decode(d: &mut Decoder) -> Decoded<Self> {
        d.require(&["m8n8"]).and(d.require(&["b16"]))?;
        let count = usize::from(d.require(&["x1", "x2", "x4"])?.as_bytes()[1] - b'0');
        let (space, loads) = (d.space(), d.name() == "ldmatrix");
        if !matches!(space, Space::Shared | Space::Generic) {
            return Err(d.unknown());
        }
        let registers = rows(if loads { d.destinations(count)? } else { d.sources(1, count)? });
        Ok(Self {
            access: Access::weak(d.address(usize::from(loads), space)?, 16),
            registers,
            transpose: d.flag("trans"),
            checks_spare_lanes: d.target <= 75 && count < 4,
        })
    }

    /// Checks that the first `count` lanes point at lines of shared memory.
    fn check_addresses(access: &Access, count: usize, warp: &Warp, machine: &Machine) -> Outcome {
        (0..count).try_for_each(|lane| {
            let checked = match access.locate(warp, lane) {
                (Space::Shared, at) => machine.shared.locate(at, access.len).map(drop),
                (_, at) => Err(finding!(IllegalAddress, "{at:#x} is not in shared memory")),
            };
            checked.map_err(|error| error.in_lane(lane))
        })
    }

    fn step(self, d: &mut Decoder) -> Step {
        let Self { access, registers, transpose, checks_spare_lanes } = self;
        let addresses = if checks_spare_lanes { LANES } else { registers.len() * 8 };
        let arrange = move |tile: &Row| if transpose { transposed(tile) } else { *tile };
        if d.name() == "ldmatrix" {
            return Box::new(move |warp, machine| {
                Self::check_addresses(&access, addresses, warp, machine)?;
                let mut tiles = [Row::splat(0); 4];
                for lane in 0..registers.len() * 8 {
                    let line = access.read(warp, machine, lane).map_err(|error| error.in_lane(lane))?;
                    tiles[lane / 8].0[lane % 8 * 4..][..4]
                        .copy_from_slice(&bytemuck::cast::<_, [u32; 4]>(line));
                }
                registers
                    .iter()
                    .zip(&tiles)
                    .for_each(|(&register, tile)| warp.set_row(register, arrange(tile)));
                Ok(())
            });
        }
        d.stores(Space::Shared, 16);
        Box::new(move |warp, machine| {
            Self::check_addresses(&access, addresses, warp, machine)?;
            for (index, &register) in registers.iter().enumerate() {
                let lines: [u128; 8] = bytemuck::cast(arrange(warp.row(register)));
                for (lane, line) in (index * 8..).zip(lines) {
                    access.write(warp, machine, lane, line).map_err(|error| error.in_lane(lane))?;
                }
            }
            Ok(())
        })
    }
}

/// `mma`: D = A × B + C, where n is 8. Floats are summed in f32, in the order of k.
pub struct Product {
    /// How many tiles high A, C and D are: m / 8.
    pub height: usize,
    /// Of D, A, B and C.
    pub types: [Type; 4],
    pub d: Vec<RowId>,
    /// Down first, then along k.
    pub a: Vec<RowId>,
    pub b: Vec<RowId>,
    pub c: Vec<RowId>,
    pub saturate: bool,
}

impl Product {
    pub fn decode(d: &mut Decoder) -> Decoded<Self> {
        let shape = |modifier: &str| {
            let (m, k) = modifier.strip_prefix('m')?.split_once("n8k")?;
            Some((m.parse::<usize>().ok()?, k.parse::<usize>().ok()?))
        };
        let (m, k) = d.take(shape).ok_or_else(|| d.unknown())?;
        d.require(&["row"]).and(d.require(&["col"]))?;
        let types @ [d_type, a_type, _, c_type] = [d.ty()?, d.ty()?, d.ty()?, d.ty()?];
        let (height, depth) = (m / 8, k.min(256) * a_type.bits as usize / 128);
        let known = match a_type.float {
            Some(_) => matches!((m, k, a_type.bits), (16, 4 | 8, 32) | (16, 8 | 16, 16) | (16, 16 | 32, 8)),
            None => {
                matches!((m, k, a_type.bits), (8 | 16, 16, 8) | (16, 32, 8) | (8 | 16, 32, 4) | (16, 64, 4))
            }
        };
        if !known || !Self::types_agree(types) {
            return Err(d.unknown());
        }
        Ok(Self {
            height,
            types,
            d: rows(d.destinations(height * d_type.bits as usize / 16)?),
            a: rows(d.sources(1, height * depth)?),
            b: rows(d.sources(2, depth)?),
            c: rows(d.sources(3, height * c_type.bits as usize / 16)?),
            saturate: a_type.float.is_none() && d.flag("satfinite"),
        })
    }

    fn multiply_adds(&self) -> Products {
        let ([sums, factors, ..], mut products) = (self.types, Products::default());
        let kind = match (factors.float, factors.bits) {
            (None, 4) => &mut products.int4,
            (None, _) => &mut products.int8,
            _ if sums.bits == 16 => &mut products.half_sums,
            (_, 8) => &mut products.fp8,
            (_, 16) => &mut products.f16,
            _ => &mut products.tf32,
        };
        // Each tile of A has 8 lines of 128 bits, and meets 8 columns.
        *kind = self.a.len() as u64 * 8 * u64::from(128 / factors.bits) * 8;
        products
    }

    /// Whether the manual lists this combination of the types of D, A, B and C.
    fn types_agree([d, a, b, c]: [Type; 4]) -> bool {
        let factors = match (a.float, b.float) {
            (None, None) => true,
            (Some(a_format), Some(b_format)) => {
                a.bits == 8 || a_format == b_format && a_format != format::F32
            }
            _ => false,
        };
        let sums = |sum: Type| match (a.float, sum.float) {
            (None, None) => sum.bits == 32 && sum.signed,
            (Some(_), Some(format::F32)) => true,
            (Some(a_format), Some(format::F16)) => a.bits == 8 || a_format == format::F16,
            _ => false,
        };
        factors && a.bits == b.bits && sums(c) && sums(d) && c.float == d.float
    }

    /// One row of A or column of B, from the tiles along k.
    fn line(warp: &Warp, ty: Type, tiles: impl Iterator<Item = RowId>, line: usize) -> Vec<f64> {
        let words = tiles.flat_map(|tile| &warp.row(tile).0[line * 4..][..4]);
        let elements = words
            .flat_map(|&word| (0..32).step_by(ty.bits as usize).map(move |shift| u64::from(word >> shift)));
        elements
            .map(|bits| {
                ty.float
                    .map_or(ty.value(bits) as f64, |format| format.decode(bits >> (ty.bits - format.bits())))
            })
            .collect()
    }

    /// The register, lane and shift of an element of C or D. A lane has two neighbouring columns.
    fn place(ty: Type, row: usize, column: usize) -> (usize, usize, u32) {
        let bit = (row / 8 * 2 + column % 2) * ty.bits as usize;
        (bit / 32, row % 8 * 4 + column / 2, bit as u32 % 32)
    }

    fn run(&self, warp: &mut Warp) {
        let [d_type, a_type, b_type, c_type] = self.types;
        let columns: [_; 8] =
            std::array::from_fn(|column| Self::line(warp, b_type, self.b.iter().copied(), column));
        let mut results = [Row::splat(0); 4];
        for row in 0..self.height * 8 {
            let a = Self::line(warp, a_type, self.a[row / 8..].iter().step_by(self.height).copied(), row % 8);
            for (column, b) in columns.iter().enumerate() {
                let (register, lane, shift) = Self::place(c_type, row, column);
                let c = u64::from(warp.row(self.c[register]).0[lane] >> shift);
                let products = a.iter().zip(b).map(|(a, b)| a * b);
                let bits = if let (Some(from), Some(to)) = (c_type.float, d_type.float) {
                    to.nearest(
                        products.fold(from.decode(c) as f32, |sum, product| sum + product as f32).into(),
                    )
                } else {
                    let sum = c_type.value(c) + products.sum::<f64>() as i128;
                    if self.saturate { d_type.saturate(sum) } else { sum as u64 }
                };
                let (register, lane, shift) = Self::place(d_type, row, column);
                results[register].0[lane] |= (bits as u32) << shift;
            }
        }
        self.d.iter().zip(results).for_each(|(&register, result)| warp.set_row(register, result));
    }
}
