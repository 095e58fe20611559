//! What llama.cpp's flags mean here. Left to itself, clap would read `-ngl` as `-n` with the value `gl`.

use std::ffi::OsString;

/// Each with the flag that does the same here.
const RENAMED: &[(&str, &str)] = &[
    ("-cmoe", "--cpu-moe"),
    ("-ctk", "--cache-type-k"),
    ("-ctv", "--cache-type-v"),
    ("-dev", "--devices"),
    ("-fa", "--flash-attn"),
    ("-fitt", "--reserve"),
    ("-md", "--spec-draft-model"),
    ("-mg", "--main-gpu"),
    ("-ncmoe", "--n-cpu-moe"),
    ("-ngl", "--gpu-layers"),
    ("-no-cnv", "--raw"),
    ("-np", "--parallel"),
    ("-sm", "--split-mode"),
    ("-sys", "--system-prompt"),
    ("-ts", "--tensor-split"),
    ("-ub", "--ubatch-size"),
    ("--device", "--devices"),
    ("--draft", "--spec-draft-n-max"),
    ("--draft-max", "--spec-draft-n-max"),
    ("--draft-n", "--spec-draft-n-max"),
    ("--draft-p-min", "--spec-draft-p-min"),
    ("--fit-target", "--reserve"),
    ("--n-gpu-layers", "--gpu-layers"),
    ("--no-conversation", "--raw"),
    ("--output-file", "--output"),
    ("--temperature", "--temp"),
];

/// Switches that ask for what happens here anyway.
const DEFAULTS: &str = "--jinja --mmap --no-context-shift --no-display-prompt --no-escape --no-mmproj --no-warmup \
                        --simple-io --single-turn -st";

/// Flags with no counterpart, and what to do without them.
const ADVICE: &[(&str, &str)] = &[
    ("-ot --override-tensor", "tensors are placed by the plan, which --n-cpu-moe and --tensor-split steer"),
    ("-fit --fit -fitc --fit-ctx", "every model is fitted to its devices, as `piebald plan` shows"),
    ("-tb --threads-batch -td -tbd", "-t sets the threads for all work"),
    ("-ngld -devd -otd -ctkd -ctvd -cmoed -ncmoed", "a draft model is placed by the plan"),
    ("-hft --hf-token", "set HF_TOKEN"),
    ("--offline", "set HF_HUB_OFFLINE=1"),
    ("--list-devices", "`piebald devices` lists them"),
    ("--prompt-cache", "--save-state and --load-state keep a run's cache"),
];

/// Its other flags of several letters after one dash.
const OTHERS: &str = "-ag -bf -bs -Cb -cb -Cbd -Cd -cl -cms -cnv -co -Cr -cram -Crb -Crbd -Crd -ctxcp -dio -dr -dt -fitp \
                      -gan -gaw -if -jf -kvo -kvu -lcd -lcs -lm -lv -mli -mm -mmu -mu -ndio -nkvo -no-ag -no-kvu -nocb \
                      -npl -npp -nr -ns -ntg -ofreq -pg -pps -ptc -rea -sp -sps -sysf -tgs -to";

const HUB_MODEL: &str = "-hf -hfr --hf-repo";
const HUB_FILE: &str = "-hff --hf-file";
const HUB_DRAFT: &str = "-hfd -hfrd --hf-repo-draft --spec-draft-hf";

fn is_among(flags: &str, flag: &str) -> bool {
    flags.split(' ').any(|known| known == flag)
}

pub fn own(flag: &str) -> Option<&'static str> {
    RENAMED.iter().find(|(theirs, _)| *theirs == flag).map(|(_, own)| *own)
}

pub fn is_default(flag: &str) -> bool {
    is_among(DEFAULTS, flag)
}

pub fn is_known(flag: &str) -> bool {
    refusal(flag, "").is_some() || [HUB_MODEL, HUB_FILE, HUB_DRAFT].iter().any(|flags| is_among(flags, flag))
}

/// What to say if `flag` is one of these, and `command` has no use for it.
pub fn refusal(flag: &str, command: &str) -> Option<String> {
    let advice =
        ADVICE.iter().find(|(flags, _)| is_among(flags, flag)).map(|(_, advice)| format!("; {advice}"));
    (advice.is_some() || own(flag).is_some() || is_among(OTHERS, flag)).then(|| {
        format!("llama.cpp's {flag} is not an option of `piebald {command}`{}", advice.unwrap_or_default())
    })
}

/// The models that `-hf` and its like name.
#[derive(Default)]
pub struct HubModels {
    repos: Vec<String>,
    files: Vec<String>,
    drafts: Vec<String>,
}

impl HubModels {
    /// Whether `flag` is one of those. If so, its value is taken.
    pub fn takes(&mut self, flag: &str, value: impl FnOnce() -> Option<OsString>) -> Result<bool, String> {
        let lists =
            [(HUB_MODEL, &mut self.repos), (HUB_FILE, &mut self.files), (HUB_DRAFT, &mut self.drafts)];
        let Some((_, list)) = lists.into_iter().find(|(flags, _)| is_among(flags, flag)) else {
            return Ok(false);
        };
        let value =
            value().and_then(|value| value.into_string().ok()).filter(|value| !value.starts_with('-'));
        list.push(value.ok_or_else(|| format!("{flag} needs a name on the hub"))?);
        Ok(true)
    }

    /// `-hf a/b` is `--model a/b:latest`, and with `-hff c.gguf` it is `--model a/b/c.gguf`.
    pub fn into_arguments(self) -> Result<Vec<OsString>, String> {
        let tagged = |repo: &String| if repo.contains(':') { repo.clone() } else { format!("{repo}:latest") };
        let models = match (&self.repos[..], &self.files[..]) {
            (repos, []) => repos.iter().map(tagged).collect(),
            ([repo], [file]) => vec![format!("{}/{file}", repo.split(':').next().unwrap_or(repo))],
            _ => return Err("-hff names one file, of the repository that one -hf names".into()),
        };
        let drafts = self.drafts.iter().map(|repo| format!("--spec-draft-model={}", tagged(repo)));
        Ok(models.iter().map(|model| format!("--model={model}")).chain(drafts).map(OsString::from).collect())
    }
}
