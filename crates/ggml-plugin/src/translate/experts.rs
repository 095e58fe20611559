//! Mixtures of experts. llama.cpp spells one out in about twenty ops, which become a route, gate with up, and a mix.

use piebald::{NodeId, Result, Route, Routing};

use super::flow::Read;
use super::ops::check_product;
use super::window::Window;
use super::{Translator, unsupported};
use crate::snapshot::Step;

/// Ranking takes a round for each index, so a vocabulary is better sorted by ggml.
const MAX_RANKED: usize = 1024;
const DESCENDING: i32 = 1;

/// The sources of a `MUL_MAT_ID`, and of an `ADD_ID` after it.
#[derive(Clone, Copy)]
struct Product {
    reads: [Read; 3],
    bias: Option<Read>,
}

impl Translator<'_> {
    pub(super) fn top_k(&mut self, step: &Step) -> Result<NodeId> {
        let [x] = self.sources(step, 0)?;
        self.ranked(x, step.result.shape[0])
    }

    fn ranked(&mut self, x: NodeId, count: usize) -> Result<NodeId> {
        if count > MAX_RANKED {
            return Err(unsupported(format!("piebald ranks at most {MAX_RANKED} values of a row")));
        }
        self.graph.top_k_indices(x, count)
    }

    /// A router sorts all its experts and then views the first few, so only those are found.
    pub(super) fn argsort(&mut self, step: &Step) -> Result<Option<NodeId>> {
        let [mut x] = self.sources(step, 1)?;
        if step.params[0] != DESCENDING {
            x = self.graph.scale(x, -1.0, 0.0)?;
        }
        let (root, whole) = (self.flow.root(self.now), Window::dense(step.result.shape));
        let view = root.views.first().filter(|_| step.uses == 1 && !root.is_fixed && root.changes.is_empty());
        let first_few =
            view.and_then(|&view| Window::of(&self.flow.steps[view].result).ok()).filter(|window| {
                window.offset == 0
                    && window.strides[0] <= 1
                    && (&window.shape[1..], &window.strides[1..]) == (&whole.shape[1..], &whole.strides[1..])
            });
        let Some(window) = first_few else { return self.ranked(x, whole.shape[0]).map(Some) };
        let indices = self.ranked(x, window.shape[0])?;
        self.pin(indices)?;
        if !self.flow.is_private(self.now) {
            let place = self.node(&step.result, None, window)?;
            self.graph.copy(indices, place)?;
        }
        self.parts.insert(self.now, vec![(window, indices)]);
        Ok(None)
    }

    /// If the `GET_ROWS` at `at` picks the greatest of some scores: the step that has ranked them.
    fn ranking_of(&self, at: usize) -> Option<usize> {
        let (flow, scores, chosen) = (self.flow, Read(at, 0), Read(at, 1));
        let sort = flow.origin(chosen)?.writer;
        let [experts, tokens, planes, cubes] = flow.steps[sort].result.shape;
        let is_ranking = flow.steps[sort].op == "ARGSORT"
            && flow.steps[sort].params[0] == DESCENDING
            && self.parts.get(&sort)?.first()?.0 == flow.window(chosen)?
            && flow.origin(scores) == flow.origin(Read(sort, 0))
            && flow.is_whole(scores)
            && flow.is_whole(Read(sort, 0))
            && (flow.operand(scores)?.shape, [planes, cubes]) == ([1, experts, tokens, 1], [1, 1]);
        is_ranking.then_some(sort)
    }

    /// The logits, if the scores that `sort` ranks are their softmax.
    fn logits_under(&self, sort: usize) -> Option<Read> {
        let at = self.flow.producer(Read(sort, 0), "SOFT_MAX").filter(|&at| is_plain(self.flow.steps[at]))?;
        self.still(Read(at, 0))
            .filter(|_| self.flow.steps[at].result.shape == self.flow.steps[sort].result.shape)
    }

    /// For a `GET_ROWS`: the chosen experts' parts of a softmax.
    pub(super) fn shares_among_all(&mut self) -> Result<Option<NodeId>> {
        let route = self.ranking_of(self.now).and_then(|sort| Some((sort, self.logits_under(sort)?)));
        self.route(route, Routing::AmongAll)
    }

    /// For a `SOFT_MAX`: that of the chosen experts' logits, as gpt-oss has it.
    pub(super) fn shares_among_chosen(&mut self) -> Result<Option<NodeId>> {
        let find = || {
            let (step, chosen) = (self.flow.steps[self.now], self.flow.producer(self.read(0), "GET_ROWS")?);
            let sort = self.ranking_of(chosen)?;
            (is_plain(step) && step.result.shape[0] == self.flow.steps[chosen].result.shape[1])
                .then_some(())?;
            Some((sort, self.still(Read(sort, 0))?))
        };
        self.route(find(), Routing::AmongChosen)
    }

    /// For a `DIV`: the chosen experts' parts of a softmax, over their sum.
    pub(super) fn normalised_shares(&mut self) -> Result<Option<NodeId>> {
        let (flow, shares) = (self.flow, self.read(0));
        let find = || {
            let chosen = flow.producer(shares, "GET_ROWS")?;
            let (sort, [_, count, tokens, _]) = (self.ranking_of(chosen)?, flow.steps[chosen].result.shape);
            // The greatest shares are at least the mean one, so a low floor never acts.
            let least = count as f32 / flow.steps[sort].result.shape[0] as f32;
            let clamp = flow.producer(self.read(1), "CLAMP").filter(|&at| {
                flow.steps[at].float_param(0) < least / 2.0 && flow.steps[at].float_param(1) > 2.0
            });
            let sum = flow.producer(clamp.map_or(self.read(1), |at| Read(at, 0)), "SUM_ROWS")?;
            let shapes =
                [shares, Read(sum, 0), self.read(1)].map(|read| flow.operand(read).map(|it| it.shape));
            let is_own_sum = flow.producer(Read(sum, 0), "GET_ROWS") == Some(chosen)
                && shapes == [count, count, 1].map(|len| Some([len, tokens, 1, 1]));
            Some((sort, self.logits_under(sort).filter(|_| is_own_sum)?))
        };
        self.route(find(), Routing::AmongChosen)
    }

    /// Gives the shares, and has later steps take the experts from the same route.
    fn route(&mut self, found: Option<(usize, Read)>, routing: Routing) -> Result<Option<NodeId>> {
        let Some((sort, logits)) = found else { return Ok(None) };
        let (window, logits) = (self.parts[&sort][0].0, self.source(logits)?);
        let route = self.graph.route(logits, window.shape[0], routing)?;
        self.pin(route.experts)?;
        self.parts.insert(sort, vec![(window, route.experts)]);
        Ok(Some(route.shares))
    }

    pub(super) fn mul_mat_id(&mut self, step: &Step) -> Result<NodeId> {
        check_product(step, 3)?;
        let [w, x, experts] = self.required()?;
        self.graph.mul_mat_id(w, x, experts, None)
    }

    pub(super) fn add_id(&mut self, step: &Step) -> Result<NodeId> {
        let [x, bias, experts] = self.sources(step, 0)?;
        if let Some(product) = self.biased_product(self.now) {
            let [w, x, experts] = self.all(product.reads)?;
            return self.graph.mul_mat_id(w, x, experts, Some(bias));
        }
        // Each token looks its rows up in the same table.
        let mut tables = Window::of(&self.operand(self.read(1))?)?;
        tables.shape[2] = step.result.shape[2];
        let tables = self.source_as(self.read(1), tables)?;
        let rows = self.graph.get_rows(tables, experts)?;
        self.graph.add(x, rows)
    }

    /// The product of the `MUL_MAT_ID` at `at`.
    fn product(&self, at: usize) -> Option<Product> {
        let [w, x, experts] = [0, 1, 2].map(|index| self.still(Read(at, index)));
        Some(Product { reads: [w?, x?, experts?], bias: None })
    }

    /// The product that the `ADD_ID` at `at` adds the same experts' biases to.
    fn biased_product(&self, at: usize) -> Option<Product> {
        let (flow, own) = (self.flow, self.flow.producer(Read(at, 0), "MUL_MAT_ID")?);
        let experts = |at| (flow.origin(Read(at, 2)), flow.operand(Read(at, 2)));
        let is_alike = experts(own) == experts(at)
            && flow.steps[own].result.shape == flow.steps[at].result.shape
            && flow.operand(Read(at, 1))?.shape[1] == flow.operand(Read(own, 0))?.shape[2];
        Some(Product { bias: Some(self.still(Read(at, 1)).filter(|_| is_alike)?), ..self.product(own)? })
    }

    /// The product that a read is a view of, and its shape.
    fn product_behind(&self, read: Read) -> Option<(Product, [usize; 4])> {
        let at = self.flow.writer(read, "ADD_ID").or_else(|| self.flow.writer(read, "MUL_MAT_ID"))?;
        let step = self.flow.steps[at];
        Some((
            if step.op == "ADD_ID" { self.biased_product(at) } else { self.product(at) }?,
            step.result.shape,
        ))
    }

    /// For a GLU: its gate and up as products of their own, if they are the halves of one.
    pub(super) fn merged_experts(&mut self) -> Result<Option<[NodeId; 2]>> {
        let half = |index: usize| {
            let (read, window) = (self.read(index), self.flow.window(self.read(index))?);
            let ((product, shape), len) = (self.product_behind(read)?, window.shape[0]);
            let rows =
                Window { shape: [len, shape[1], shape[2], 1], offset: window.offset, ..Window::dense(shape) };
            (window == rows && shape[0] == 2 * len && window.offset <= len)
                .then_some((product, window.offset..window.offset + len))
        };
        let (Some(gate), Some(up)) = (half(0), half(1)) else { return Ok(None) };
        let [gate, up] = [gate, up].map(|(product, rows)| {
            let [w, x, experts] = self.all(product.reads)?;
            let w = self.graph.narrow(w, 1, rows.clone())?;
            let bias =
                product.bias.map(|bias| self.source(bias).and_then(|all| self.graph.narrow(all, 0, rows)));
            let half = self.graph.mul_mat_id(w, x, experts, bias.transpose()?)?;
            self.pin(half)
        });
        Ok(Some([gate?, up?]))
    }

    /// If a read is of one slot of every token in the result of a `MUL`: that step and the slot.
    fn slot(&self, read: Read) -> Option<(usize, usize)> {
        let (at, window) = (self.flow.writer(read, "MUL")?, self.flow.window(read)?);
        let [len, chosen, tokens, cubes] = self.flow.steps[at].result.shape;
        let slot = window.offset / len;
        let is_slot = window == Window::new([len, tokens, 1, 1], [1, len * chosen, 0, 0], slot * len);
        (is_slot && cubes == 1).then_some((at, slot))
    }

    /// If the `ADD` at `at` ends a sum of the first slots of one such result: the `MUL`, and how many they are.
    fn summed_slots(&self, at: usize) -> Option<(usize, usize)> {
        let last = self.slot(Read(at, 1))?;
        let before = match self.flow.producer(Read(at, 0), "ADD") {
            Some(earlier) => self.summed_slots(earlier)?,
            None => self.slot(Read(at, 0)).filter(|&(_, slot)| slot == 0).map(|(mul, _)| (mul, 1))?,
        };
        (before == last).then_some((last.0, last.1 + 1))
    }

    /// For an `ADD`: the sum over all slots of a product times its shares.
    pub(super) fn mixed_experts(&mut self) -> Result<Option<NodeId>> {
        let find = || {
            let (mul, count) = self.summed_slots(self.now)?;
            let ((product, shape), shares) = (self.product_behind(Read(mul, 0))?, self.still(Read(mul, 1))?);
            let is_mix = self.flow.is_whole(Read(mul, 0))
                && (shape, count) == (self.flow.steps[mul].result.shape, shape[1])
                && self.flow.operand(shares)?.shape == [1, count, shape[2], 1];
            is_mix.then_some((product, shares))
        };
        let Some((product, shares)) = find() else { return Ok(None) };
        let ([w, x, experts], shares) = (self.all(product.reads)?, self.source(shares)?);
        let shares = self.graph.permute(shares, [1, 2, 0, 3])?;
        let bias = product.bias.map(|bias| self.source(bias)).transpose()?;
        self.graph.mix_experts(w, x, Route { experts, shares }, bias).map(Some)
    }
}

/// Whether a `SOFT_MAX` has no scale, mask or sinks.
fn is_plain(step: &Step) -> bool {
    step.sources.len() == 1 && step.float_param(0) == 1.0
}
