//! The `ref` backend: scalar, obvious code with `f64` sums. It defines what every op means.

mod attention;
mod experts;
mod ops;
mod recurrent;
mod view;

use std::sync::Arc;

use self::view::View;
use super::{Buffers, Device, DeviceInfo, HostDevice, HostEngine, Program};
use crate::buffer::Span;
use crate::graph::Op;
use crate::sched::{Kernel, Target, Task};
use crate::{Error, Result};

pub(crate) fn open() -> Arc<dyn Device> {
    let info = DeviceInfo { id: "ref".into(), name: "scalar reference".into(), ..DeviceInfo::default() };
    Arc::new(HostDevice { info, engine: Arc::new(Reference) })
}

struct Reference;

impl Target for Reference {
    fn supports(&self, task: &Task) -> bool {
        matches!(task.kernel, Kernel::Op(_))
    }

    fn is_host(&self) -> bool {
        true
    }
}

impl HostEngine for Reference {
    fn prepare(&self, tasks: &[&Task], buffers: &Buffers, _: Span) -> Result<Box<dyn Program>> {
        let call = |task: &&Task| {
            let Kernel::Op(op) = task.kernel else {
                return Err(Error::Schedule(format!("ref has no kernel {}", task.kernel)));
            };
            // An op's state comes last among the sources, as it does in the graph.
            let sources =
                task.sources.iter().chain(&task.outputs[1..]).map(|source| View::new(source, buffers));
            Ok((op, sources.collect::<Result<_>>()?, View::new(&task.outputs[0], buffers)?))
        };
        Ok(Box::new(Calls(tasks.iter().map(call).collect::<Result<_>>()?)))
    }
}

struct Calls(Vec<(Op, Vec<View>, View)>);

impl Program for Calls {
    fn launch(&mut self) -> Result<()> {
        self.0.iter().try_for_each(|(op, sources, output)| ops::compute(*op, sources, output))
    }
}
