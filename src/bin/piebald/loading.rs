//! The steps from a command's options to a loaded model: finding it, opening the devices, planning, and saying so.

use std::path::{Path, PathBuf};

use indicatif::HumanBytes;
use piebald::{
    Context, ContextOptions, Result,
    engine::{Engine, Session, Setup},
    io::{
        Access,
        hub::{self, HubOptions},
    },
    model::{Model, Output},
    plan::Plan,
};

use crate::{
    console, fit,
    options::{LoadOptions, ModelOptions},
    output,
    speculation::Drafting,
    values,
};

/// Open devices, and where a model's tensors go on them. Nothing has been allocated yet.
pub struct Placed {
    pub context: Context,
    pub setup: Setup,
}

impl Placed {
    pub fn load(&self) -> Result<Session> {
        let Setup { model, options, .. } = &self.setup;
        Session::load(model, &self.context, &self.setup.tensors(), options.clone(), &mut progress())
    }

    pub fn load_engine(&self) -> Result<Engine> {
        let Setup { model, options, .. } = &self.setup;
        Engine::load(model, &self.context, &self.setup.tensors(), options.clone(), &mut progress())
    }
}

fn progress() -> impl FnMut(u64, u64) {
    let bar = console::percent_bar("loading");
    move |done, total| {
        bar.set_length(total);
        bar.set_position(done);
    }
}

impl ModelOptions {
    /// Finds the model, downloading it if need be, and reads its headers.
    pub fn open(&self) -> Result<Model> {
        Model::open(locate(&self.model)?, self.access())
    }

    /// The files that no output may replace.
    pub fn inputs(&self, model: &Model) -> Vec<PathBuf> {
        let named = [&self.model].into_iter().chain(&self.loading.fit.imatrix).filter(|path| path.is_file());
        named.cloned().chain(output::files_of(model)).collect()
    }

    pub fn access(&self) -> Access {
        if self.no_mmap { Access::Stream } else { Access::Map }
    }
}

impl LoadOptions {
    /// Loads `model` with room for `tokens`, and for batches that give `output`.
    pub fn load(&self, output: Output, model: &Model, tokens: usize) -> Result<Session> {
        self.place(self.open_devices()?, output, model, &Drafting::NONE, [tokens; 2])?.load()
    }

    /// The first half of loading: plans where the tensors go, and says so. There is room for `needed` tokens at least.
    /// Without `-c`, the context is `preferred` tokens.
    pub fn place(
        &self,
        context: Context,
        output: Output,
        model: &Model,
        drafting: &Drafting,
        [needed, preferred]: [usize; 2],
    ) -> Result<Placed> {
        let mut options = self.session_options(model, needed, preferred)?;
        options.speculation = drafting.speculation;
        let pins = self.plan_options(context.devices().len())?;
        let rig = fit::survey(&context, &pins, false)?;
        let setup =
            Setup::plan("the model", model, drafting.draft.as_ref(), &options, output, (&rig, &pins))?;
        self.fit.check_target(&setup.plan)?;
        describe(&setup.plan);
        Ok(Placed { context, setup })
    }

    pub fn open_devices(&self) -> Result<Context> {
        let mut options = ContextOptions::default();
        (options.threads, options.simd) = (self.threads.filter(|&count| count > 0), self.simd);
        Context::open_with(&self.device_list(), &options)
    }
}

/// Opens what `--devices` lists.
pub fn open_devices(list: Option<&str>, options: &ContextOptions) -> Result<Context> {
    Context::open_with(&values::device_list(list), options)
}

/// The local path of `model`, which is downloaded first if it names something on the hub.
pub fn locate(model: &Path) -> Result<PathBuf> {
    let mut current = None;
    hub::locate(model, &HubOptions::from_env(), &mut |progress| {
        current.take_if(|(file, _)| file != progress.file);
        let (_, bar) = current.get_or_insert_with(|| {
            console::note(format_args!("downloading {} ({})", progress.file, HumanBytes(progress.total)));
            (progress.file.to_owned(), console::byte_bar(progress.file, progress.total))
        });
        bar.set_position(progress.done);
    })
}

/// Prints card, share and types together, so that swapped shares are plain to see.
fn describe(plan: &Plan) {
    if plan.devices.len() > 1 {
        console::note(format_args!("split mode: {}", plan.mode));
    }
    for device in &plan.devices {
        let types: Vec<_> = device.types.iter().map(|dtype| dtype.name()).collect();
        console::note(format_args!(
            "{:<7} {:<24} {:>4.0}%  {:<10} {:>10} weights, {} cache",
            device.id,
            device.name,
            100.0 * device.share,
            if types.is_empty() { "-".into() } else { types.join("+") },
            HumanBytes(device.weight_bytes).to_string(),
            HumanBytes(device.state_bytes),
        ));
    }
    warn_of(plan);
}

/// Prints the warnings of a plan, and of its placements.
pub fn warn_of(plan: &Plan) {
    let placements = plan.models.iter().flat_map(|model| model.placement.warnings());
    plan.warnings.iter().chain(placements).for_each(console::warn);
}
