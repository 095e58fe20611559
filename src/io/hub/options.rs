//! Where the hub and its cache are.

use std::{env, fmt, path::PathBuf, time::Duration};

/// How to reach the hub. Only [`from_env`](Self::from_env) looks at the environment.
#[derive(Clone)]
#[non_exhaustive]
pub struct HubOptions {
    /// The hub's address, or a mirror's.
    pub endpoint: String,
    /// An access token. It is sent to the endpoint alone, never to a host that it redirects to.
    pub token: Option<String>,
    /// The folder that holds the `models--OWNER--REPO` folders.
    pub cache: PathBuf,
    /// Use the cache only.
    pub offline: bool,
    /// A PEM file of the authorities to trust, in place of the system's.
    pub certificates: Option<PathBuf>,
    /// How long the server may stay silent.
    pub timeout: Duration,
    pub(super) proxy: Option<ureq::Proxy>,
    /// The file that the token came from, if it came from one.
    login: Option<PathBuf>,
    pub(super) withholds_token: bool,
}

impl HubOptions {
    /// The public hub, with no token and no proxy, cached in this folder.
    pub fn new(cache: impl Into<PathBuf>) -> Self {
        Self {
            endpoint: "https://huggingface.co".into(),
            token: None,
            cache: cache.into(),
            offline: false,
            certificates: None,
            timeout: Duration::from_secs(60),
            proxy: None,
            login: None,
            withholds_token: false,
        }
    }

    /// The options that the Python client would use: `HF_ENDPOINT`, `HF_TOKEN` (or the token saved by
    /// logging in), `HF_HUB_DISABLE_IMPLICIT_TOKEN`, `HF_HUB_CACHE`, `HF_HOME`, `XDG_CACHE_HOME`,
    /// `HF_HUB_OFFLINE`, `HF_HUB_DOWNLOAD_TIMEOUT`, `SSL_CERT_FILE` and the usual proxy variables.
    pub fn from_env() -> Self {
        let user_cache = || path("XDG_CACHE_HOME").unwrap_or_else(|| home().join(".cache"));
        let hf_home = path("HF_HOME").unwrap_or_else(|| user_cache().join("huggingface"));
        let cache = path("HF_HUB_CACHE").or_else(|| path("HUGGINGFACE_HUB_CACHE"));
        let is_on = |name| {
            text(name)
                .is_some_and(|value| ["1", "on", "yes", "true"].contains(&value.to_lowercase().as_str()))
        };
        let given = text("HF_TOKEN").or_else(|| text("HUGGING_FACE_HUB_TOKEN"));
        let login = given.is_none().then(|| path("HF_TOKEN_PATH").unwrap_or_else(|| hf_home.join("token")));
        let saved = || crate::io::read_text(login.as_ref()?).ok().and_then(trimmed);
        let withholds_token = is_on("HF_HUB_DISABLE_IMPLICIT_TOKEN");
        let token = if withholds_token { None } else { given.or_else(saved) };
        let seconds = text("HF_HUB_DOWNLOAD_TIMEOUT").and_then(|seconds| seconds.parse::<u32>().ok());

        let defaults = Self::new(cache.unwrap_or_else(|| hf_home.join("hub")));
        Self {
            endpoint: text("HF_ENDPOINT").unwrap_or(defaults.endpoint),
            login: login.filter(|_| token.is_some()),
            token,
            withholds_token,
            cache: defaults.cache,
            offline: is_on("HF_HUB_OFFLINE") || is_on("TRANSFORMERS_OFFLINE"),
            certificates: path("SSL_CERT_FILE"),
            timeout: seconds.map_or(defaults.timeout, |seconds| Duration::from_secs(seconds.max(1).into())),
            proxy: ureq::Proxy::try_from_env(),
        }
    }

    /// Where the token came from, for a message.
    pub(super) fn token_origin(&self) -> String {
        let saved =
            |path: &PathBuf| format!("the login saved in {} (`hf auth login` renews it)", path.display());
        self.login.as_ref().map_or("HF_TOKEN".into(), saved)
    }
}

impl fmt::Debug for HubOptions {
    /// Leaves out the token and the proxy, which may hold a password.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("HubOptions")
            .field("endpoint", &self.endpoint)
            .field("cache", &self.cache)
            .field("offline", &self.offline)
            .field("certificates", &self.certificates)
            .field("timeout", &self.timeout)
            .finish_non_exhaustive()
    }
}

fn trimmed(value: String) -> Option<String> {
    Some(value.trim().to_owned()).filter(|value| !value.is_empty())
}

fn text(variable: &str) -> Option<String> {
    env::var(variable).ok().and_then(trimmed)
}

fn path(variable: &str) -> Option<PathBuf> {
    let path = PathBuf::from(env::var_os(variable).filter(|value| !value.is_empty())?);
    Some(path.strip_prefix("~").map_or_else(|_| path.clone(), |rest| home().join(rest)))
}

fn home() -> PathBuf {
    env::home_dir().unwrap_or_default()
}
