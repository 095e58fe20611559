//! Cases for delta nets with keys of 128, whose prompts CUDA takes in chunks of 16 tokens on tensor cores.

use super::Table;
use super::recurrent::{
    FAINT_TAPS, SLOT_USES, SLOTS, delta_net_block, floored_delta_net_block, net_sources,
    net_sources_in_slots, rule_sources, rule_sources_in_slots, stable_rule,
};
use crate::check::source::{Home, Source, Strides};
use crate::check::tolerance::Tolerance;
use crate::check::values::Values;

const LEN: usize = 128;
/// The fewest rows of state that are taken in chunks.
const NARROW: [usize; 2] = [LEN, 64];
const ONE_HEAD: [usize; 2] = [1, 1];
const AROUND_CHUNKS: [usize; 6] = [15, 16, 17, 31, 32, 33];

/// With one head a row is a token. These begin two of the sequences of `SLOT_USES[1]`, within a chunk and at its end.
const POISONED: Values = Values::Pattern("poisoned", |normal, _, token| match token {
    6 | 15 => f32::NAN,
    _ => normal,
});

pub(super) fn delta_rule(table: &mut Table) {
    fn add(table: &mut Table, sources: impl Into<Vec<Source>>) {
        table.add(sources, Tolerance::F16, stable_rule);
    }
    for tokens in AROUND_CHUNKS {
        add(table, rule_sources(NARROW, [1, 2], tokens, 1));
    }
    add(table, rule_sources([LEN, LEN], [2, 4], 20, 2));
    add(table, rule_sources(NARROW, [1, 9], 16, 1));
    for strides in Strides::UNUSUAL {
        add(table, rule_sources(NARROW, [2, 2], 17, 2).map(|source| source.strides(strides)));
    }
    for uses in SLOT_USES {
        add(table, rule_sources_in_slots(NARROW, [1, 2], 40, uses));
    }
    for source in 0..5 {
        let mut sources = rule_sources_in_slots(NARROW, ONE_HEAD, 40, SLOT_USES[1]);
        sources[source].values = POISONED;
        add(table, sources);
    }
    hard_rules(table);
}

/// The sources go to the rule as they are. Its result is normalised, so that small tokens count as much as large.
fn hard_rules(table: &mut Table) {
    const NORMAL: Values = Values::Gaussian;
    // Keys are about 0.9 long.
    const KEYS: Values = Values::Pattern("keys", |normal, _, _| 0.08 * normal);
    const ONE_KEY: Values = Values::Pattern("one-key", |_, column, _| 0.124 * (column as f32).sin());
    const LIKE_KEYS: Values =
        Values::Pattern("like-keys", |normal, column, _| 0.124 * (column as f32).sin() + 0.002 * normal);
    const NO_DECAY: Values = Values::Pattern("no-decay", |normal, _, _| -1e-6 * normal.abs());
    const DECAY: Values = Values::Pattern("decay", |normal, _, _| -0.1 * normal.abs());
    const ANY_DECAY: Values = Values::Pattern("any-decay", |normal, _, token| match token % 23 {
        11 => f32::NEG_INFINITY,
        19 => -1e9,
        _ => -(4.0 * normal).exp(),
    });
    const BETA: Values = Values::Pattern("beta", |normal, _, _| 1.0 / (1.0 + (-normal).exp()));
    const ONE: Values = Values::Pattern("one", |_, _, _| 1.0);
    const ZERO: Values = Values::Pattern("zero", |_, _, _| 0.0);
    const FAINT: Values = Values::Pattern("faint", |normal, _, _| 1e-9 * normal.abs());
    const LARGE: Values = Values::Pattern("large", |normal, _, _| 7e4 * normal);
    const SPIKES: Values =
        Values::Pattern(
            "spikes",
            |normal, column, token| {
                if token % 21 == 5 && column % 9 == 0 { 7e4 } else { 0.1 * normal }
            },
        );
    const LONG_KEYS: Values = Values::Pattern("long-keys", |normal, _, _| 2e3 * normal);

    for (tokens, values) in [
        (1024, [NORMAL, KEYS, NORMAL, NO_DECAY, BETA, NORMAL]),
        (256, [LIKE_KEYS, LIKE_KEYS, NORMAL, NO_DECAY, ONE, NORMAL]),
        (64, [NORMAL, ONE_KEY, NORMAL, NO_DECAY, ONE, NORMAL]),
        (64, [NORMAL, KEYS, NORMAL, ANY_DECAY, BETA, NORMAL]),
        (64, [NORMAL, KEYS, SPIKES, DECAY, BETA, NORMAL]),
        (40, [LARGE, KEYS, LARGE, DECAY, BETA, LARGE]),
        (40, [LARGE, KEYS, NORMAL, DECAY, FAINT, ZERO]),
        (40, [NORMAL, LONG_KEYS, LARGE, DECAY, FAINT, ZERO]),
    ] {
        let mut sources = rule_sources(NARROW, ONE_HEAD, tokens, 1);
        sources.iter_mut().zip(values).for_each(|(source, values)| source.values = values);
        // Sums cancel here: like keys make changes that undo one another, and the norm magnifies the rounding of a
        // query that nearly misses the one key that counts.
        table.add(sources, Tolerance::F16.times(4), |graph, nodes| {
            let mixed = graph.delta_rule([nodes[0], nodes[1], nodes[2]], nodes[3], nodes[4], nodes[5])?;
            graph.rms_norm(mixed, 1e-12)
        });
    }
}

pub(super) fn delta_net(table: &mut Table) {
    fn add(table: &mut Table, sources: impl Into<Vec<Source>>) -> &mut Table {
        table.add(sources, Tolerance::F16, delta_net_block)
    }
    for tokens in AROUND_CHUNKS {
        add(table, net_sources(LEN, ONE_HEAD, tokens, 1));
    }
    add(table, net_sources(LEN, [2, 4], 18, 2));
    add(table, &net_sources(LEN, [1, 3], 16, 1)[..9]).with_every_option();
    for strides in Strides::UNUSUAL {
        // These are read value by value, so they need no alignment.
        let mut unusual = net_sources(LEN, ONE_HEAD, 17, 2);
        let loose = unusual[..6].iter_mut().filter(|source| source.home != Home::Mirrored);
        loose.for_each(|source| source.strides = strides);
        add(table, unusual.clone());
        unusual[8].strides = strides;
        add(table, unusual);
    }
    let in_slots = |uses| net_sources_in_slots(LEN, ONE_HEAD, 40, SLOTS, &[uses]);
    for uses in SLOT_USES {
        add(table, in_slots(uses));
    }
    let mut poisoned = in_slots(SLOT_USES[1]);
    poisoned[0].values = POISONED;
    add(table, poisoned);
    for (source, values) in [(0, Values::Uneven(7e4)), (1, FAINT_TAPS[0]), (1, FAINT_TAPS[1])] {
        let mut sources = net_sources(LEN, ONE_HEAD, 20, 1);
        sources[source].values = values;
        add(table, sources.clone());
        table.add(sources, Tolerance::F16, floored_delta_net_block).note("floored");
    }
}
