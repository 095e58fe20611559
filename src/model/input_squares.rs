//! The part of a graph that measures importance: how strongly the tokens drive each column of each matrix.

use std::collections::HashMap;

use crate::{DType, Error, Graph, NodeId, Result, Role, TensorSpec};

#[derive(Default)]
pub(super) struct InputSquares {
    /// By the name of a matrix: its part of [`Output::InputSquares`](super::Output::InputSquares), as one column.
    sums: HashMap<String, NodeId>,
    /// A row and a column for each expert.
    identity: Option<NodeId>,
}

impl InputSquares {
    /// Takes the sums of a matrix's input `x` here and now, so that `x` needn't be kept.
    pub fn observe(&mut self, graph: &mut Graph, matrix: String, x: NodeId) -> Result<()> {
        let squares = graph.mul(x, x)?;
        let by_column = graph.transpose(squares)?;
        self.sums.insert(matrix, graph.sum_rows(by_column)?);
        Ok(())
    }

    /// The same for `count` experts, each of which sees only the tokens that chose it. `x` and `chosen` are as
    /// [`Graph::mul_mat_id`] takes them.
    pub fn observe_experts(
        &mut self,
        graph: &mut Graph,
        matrices: String,
        [x, chosen]: [NodeId; 2],
        count: usize,
    ) -> Result<()> {
        let ([columns, rows, tokens, _], choices) = (graph.shape(x)?.dims(), graph.shape(chosen)?.elements());
        let inputs = rows * tokens;
        let x = graph.reshape(x, [columns, inputs])?;
        if count == 1 {
            return self.observe(graph, matrices, x);
        }
        let chosen = graph.reshape(chosen, [choices])?;
        let identity = self.identity.map_or_else(|| identity(graph, chosen, count), Ok)?;
        self.identity = Some(identity);
        // For each input and expert: 1 if the one goes to the other, and else 0.
        let marks = graph.get_rows(identity, chosen)?;
        let marks = graph.reshape(marks, [count, choices / inputs, inputs])?;
        let marks = graph.permute(marks, [1, 2, 0, 3])?;
        let marks = graph.sum_rows(marks)?;
        let marks = graph.reshape(marks, [inputs, count])?;

        let squares = graph.mul(x, x)?;
        let by_column = graph.transpose(squares)?;
        let by_column = graph.contiguous(by_column)?;
        let sums = graph.mul_mat(by_column, marks)?;
        let parts = [graph.reshape(sums, [1, columns * count])?, graph.sum_rows(marks)?];
        self.sums.insert(matrices, graph.concat(&parts, 1)?);
        Ok(())
    }

    /// The sums of all the layers' matrices, in the order of the graph's tensors.
    pub fn joined(&self, graph: &mut Graph) -> Result<NodeId> {
        let matrices = graph.tensors().iter().filter(|spec| spec.role == Role::Matrix);
        let sums = matrices.map(|TensorSpec { name, .. }| {
            let unseen = || Error::Unsupported(format!("the input of {name} can't be measured"));
            self.sums.get(name).copied().ok_or_else(unseen)
        });
        let sums = sums.collect::<Result<Vec<_>>>()?;
        graph.concat(&sums, 1)
    }
}

/// An identity matrix, grown by doubling from one of the `integers`. It can't be a weight, since all of a model's graphs
/// declare the same tensors.
fn identity(graph: &mut Graph, integers: NodeId, size: usize) -> Result<NodeId> {
    let seed = graph.narrow(integers, 0, 0..1)?;
    let seed = graph.cast(seed, DType::F32)?;
    let mut matrix = graph.scale(seed, 0.0, 1.0)?;
    while graph.shape(matrix)?[0] < size {
        let zeros = graph.scale(matrix, 0.0, 0.0)?;
        let halves = [graph.concat(&[matrix, zeros], 0)?, graph.concat(&[zeros, matrix], 0)?];
        matrix = graph.concat(&halves, 1)?;
    }
    let matrix = graph.narrow(matrix, 0, 0..size)?;
    graph.narrow(matrix, 1, 0..size)
}
