//! A router's matmul with the route that follows from it.

use std::fmt;

use super::{Products, ProductsForm};
use crate::graph::Routing;
use crate::sched::{Fused, Kernel, Operand, Task};

/// [`Fused::Products`] and then [`Fused::Route`].
#[derive(Clone, Debug)]
pub(crate) struct Router {
    /// The result of the first part is the logits.
    pub products: Products,
    /// Gets what the products' norm makes of their input, which the experts read too.
    pub normed: Option<Operand>,
    pub routing: Routing,
    pub indices: Operand,
    pub shares: Operand,
}

/// The sources are those of the products. The outputs are the indices, the shares, the normed input and the products.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct RouterForm {
    products: ProductsForm,
    has_normed: bool,
    routing: Routing,
}

impl Router {
    pub fn of(task: &Task) -> Option<Self> {
        let Kernel::Fused(Fused::Router(form)) = task.kernel else { return None };
        let (&[indices, shares], rest) = task.outputs.split_first_chunk()?;
        let (normed, outputs) = rest.split_at_checked(form.has_normed.into())?;
        let kernel = Kernel::Fused(Fused::Products(form.products));
        let products = Products::of(&Task::new(kernel, task.sources.clone(), outputs.to_vec()))?;
        Some(Self { products, normed: normed.first().copied(), routing: form.routing, indices, shares })
    }

    pub fn task(&self) -> Option<Task> {
        let Task { kernel: Kernel::Fused(Fused::Products(products)), sources, outputs, .. } =
            self.products.task()?
        else {
            return None;
        };
        let form = RouterForm { products, has_normed: self.normed.is_some(), routing: self.routing };
        let outputs = [self.indices, self.shares].into_iter().chain(self.normed).chain(outputs).collect();
        Some(Task::new(Kernel::Fused(Fused::Router(form)), sources, outputs))
    }
}

impl fmt::Display for RouterForm {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}·route", self.products)
    }
}
