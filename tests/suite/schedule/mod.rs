//! The graph, placement, scheduler and executor, through the public API.

mod all_reduce;
mod copied_rows;
mod corners;
mod experts;
mod gates;
mod graph_errors;
mod lifetimes;
mod placement;
mod random_graph;
mod random_graphs;
mod shared_scratch;
mod tensors;
pub mod transformer;
mod transformers;

/// The squared error of `actual` over the squared size of `expected`.
pub fn nmse(actual: &[f32], expected: &[f32]) -> f64 {
    assert_eq!(actual.len(), expected.len());
    let error: f64 = actual.iter().zip(expected).map(|(a, b)| f64::from(a - b).powi(2)).sum();
    let size: f64 = expected.iter().map(|&b| f64::from(b).powi(2)).sum();
    if error == 0.0 { 0.0 } else { error / size }
}

/// Checks that `result` is an error whose text holds all of `phrases`.
#[track_caller]
fn refused<T>(result: piebald::Result<T>, phrases: &[&str]) {
    let message = result.err().expect("it was accepted").to_string();
    assert!(phrases.iter().all(|phrase| message.contains(phrase)), "{message:?} lacks one of {phrases:?}");
}
