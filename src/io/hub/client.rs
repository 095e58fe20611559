//! The hub's HTTP interface for one repository. Redirects are followed here, not by `ureq`, because
//! they carry a file's size and hash, and because the token must not follow them to another host.

use std::{cell::Cell, fs, path::Path, thread, time::Duration};

use serde::Deserialize;
use ureq::{
    Agent, Body,
    http::{Method, Request, Response, Uri},
    tls::{PemItem, RootCerts, TlsConfig, parse_pem},
};

use super::{HubOptions, cache::is_identifier};
use crate::{Error, Result, io::escape};

const MAX_REDIRECTS: usize = 10;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(15);
/// The waits before a request that the server was too busy for is tried again.
const BACKOFF: [Duration; 2] = [Duration::from_millis(300), Duration::from_secs(2)];
/// The hub counts requests over five minutes. A server that asks for a longer wait gets an error.
const LONGEST_WAIT: Duration = Duration::from_secs(300);

pub(super) struct Client<'a> {
    agent: Agent,
    endpoint: &'a str,
    options: &'a HubOptions,
    /// It is cleared if the hub answers only without the token.
    sends_token: Cell<bool>,
    repo: &'a str,
}

/// A file at one commit.
pub(super) struct Remote {
    pub url: String,
    pub commit: String,
    /// The SHA-256 of a large file, or Git's SHA-1 of a small one.
    pub etag: String,
    pub size: u64,
}

pub(super) fn failure(url: &str, reason: impl ToString) -> Error {
    Error::Download { url: url.into(), reason: reason.to_string() }
}

pub(super) fn header<'a>(response: &'a Response<Body>, name: &str) -> Option<&'a str> {
    response.headers().get(name)?.to_str().ok()
}

impl<'a> Client<'a> {
    pub fn new(options: &'a HubOptions, repo: &'a str) -> Result<Self> {
        let endpoint = options.endpoint.trim_end_matches('/');
        if origin(endpoint).is_none() {
            return Err(Error::Invalid(format!(
                "the hub's endpoint, {endpoint:?}, is not an http(s) address"
            )));
        }
        let roots = options.certificates.as_deref().map_or(Ok(RootCerts::PlatformVerifier), read_roots)?;
        let config = Agent::config_builder()
            .tls_config(TlsConfig::builder().root_certs(roots).build())
            .proxy(options.proxy.clone())
            .user_agent(concat!("piebald/", env!("CARGO_PKG_VERSION")))
            // Sizes and ranges must be those of the file itself.
            .accept_encoding("identity")
            .http_status_as_error(false)
            .max_redirects(0)
            .timeout_connect(Some(options.timeout.min(CONNECT_TIMEOUT)))
            .timeout_per_read(Some(options.timeout))
            .build();
        Ok(Self { agent: config.new_agent(), endpoint, options, sends_token: true.into(), repo })
    }

    pub fn repo_url(&self) -> String {
        format!("{}/{}", self.endpoint, self.repo)
    }

    /// A file's commit, hash and size, or `None` if there is no such file.
    pub fn describe(&self, revision: &str, name: &str) -> Result<Option<Remote>> {
        let url_at = |revision: &str| format!("{}/resolve/{revision}/{}", self.repo_url(), encode(name));
        let url = url_at(revision);
        let mut commit = None;
        let response = self.follow(Method::HEAD, &url, 0, |response| {
            commit = commit.take().or_else(|| header(response, "x-repo-commit").map(String::from));
            header(response, "x-linked-etag").is_some() && header(response, "x-linked-size").is_some()
        })?;
        if response.status() == 404 {
            return Ok(None);
        }
        self.check_status(&url, &response)?;
        let either = |linked, own| header(&response, linked).or_else(|| header(&response, own));
        let etag =
            either("x-linked-etag", "etag").map(|etag| etag.trim_start_matches("W/").trim_matches('"'));
        let size = either("x-linked-size", "content-length").and_then(|size| size.parse().ok());
        match (commit, etag, size) {
            (Some(commit), Some(etag), Some(size)) if is_identifier(&commit) && is_identifier(etag) => {
                Ok(Some(Remote { url: url_at(&commit), commit, etag: etag.into(), size }))
            }
            _ => Err(failure(&url, "the answer has no commit, hash or size; is this a Hugging Face hub?")),
        }
    }

    /// Starts reading at byte `start`. The server may ignore that, and answer 200 with the whole file.
    pub fn get(&self, url: &str, start: u64) -> Result<Response<Body>> {
        let response = self.follow(Method::GET, url, start, |_| false)?;
        self.check_status(url, &response)?;
        Ok(response)
    }

    /// The names of the repository's files.
    pub fn list(&self) -> Result<Vec<String>> {
        #[derive(Deserialize)]
        struct Listing {
            siblings: Vec<Sibling>,
        }
        #[derive(Deserialize)]
        struct Sibling {
            rfilename: String,
        }
        let url = format!("{}/api/models/{}", self.endpoint, self.repo);
        let body = self.get(&url, 0)?.body_mut().read_to_vec().map_err(|error| failure(&url, error))?;
        let listing: Listing = serde_json::from_slice(&body).map_err(|error| failure(&url, error))?;
        Ok(listing.siblings.into_iter().map(|sibling| sibling.rfilename).collect())
    }

    /// Follows redirects until an answer is not one, or `is_enough` accepts it.
    fn follow(
        &self,
        method: Method,
        url: &str,
        start: u64,
        mut is_enough: impl FnMut(&Response<Body>) -> bool,
    ) -> Result<Response<Body>> {
        // Errors name the first address, since later ones hold signatures.
        let mut current = url.to_owned();
        for _ in 0..=MAX_REDIRECTS {
            let response = self.send(&method, &current, start).map_err(|error| failure(url, error))?;
            if is_enough(&response) || !response.status().is_redirection() {
                return Ok(response);
            }
            let next = header(&response, "location").and_then(|location| resolve(&current, location));
            let next = next.ok_or_else(|| failure(url, "it redirects to no usable address"))?;
            if is_secure(&current) && !is_secure(&next) {
                return Err(failure(url, "it redirects from https to plain http"));
            }
            current = next;
        }
        Err(failure(url, format!("it redirects more than {MAX_REDIRECTS} times")))
    }

    fn send(&self, method: &Method, url: &str, start: u64) -> Result<Response<Body>, ureq::Error> {
        let token = self
            .options
            .token
            .as_deref()
            .filter(|_| self.sends_token.get() && origin(url) == origin(self.endpoint));
        let response = self.send_patiently(method, url, start, token)?;
        // The hub refuses an expired token even for a public file.
        if token.is_some()
            && response.status() == 401
            && let anonymous = self.send_patiently(method, url, start, None)?
            && anonymous.status().as_u16() < 400
        {
            tracing::warn!("the hub refused {}, so this goes on without it", self.options.token_origin());
            self.sends_token.set(false);
            return Ok(anonymous);
        }
        Ok(response)
    }

    /// Tries again while the server is busy, after the time that it asks for.
    fn send_patiently(
        &self,
        method: &Method,
        url: &str,
        start: u64,
        token: Option<&str>,
    ) -> Result<Response<Body>, ureq::Error> {
        let mut backoff = BACKOFF.into_iter();
        loop {
            let mut request = Request::builder().method(method).uri(url);
            if let Some(token) = token {
                request = request.header("authorization", format!("Bearer {token}"));
            }
            if start > 0 {
                request = request.header("range", format!("bytes={start}-"));
            }
            let response = self.agent.run(request.body(())?)?;
            let is_busy = response.status() == 429 || response.status().is_server_error();
            match (backoff.next().filter(|_| is_busy), asked_wait(&response)) {
                (Some(least), None) => thread::sleep(least),
                (Some(least), Some(asked)) if asked <= LONGEST_WAIT => {
                    tracing::warn!(
                        "the hub answered {}; waiting {} s, as it asks",
                        response.status(),
                        asked.as_secs()
                    );
                    // Its seconds are rounded down.
                    thread::sleep(asked + least);
                }
                _ => return Ok(response),
            }
        }
    }

    fn check_status(&self, url: &str, response: &Response<Body>) -> Result<()> {
        let status = response.status();
        let advice = match (status.as_u16(), asked_wait(response)) {
            (200..=399, _) => return Ok(()),
            (401 | 403, _) => format!("; {}", self.access_advice()),
            (429 | 500.., Some(wait)) => format!("; try again in {} s", wait.as_secs()),
            (429 | 500.., None) => "; try again later".into(),
            _ => String::new(),
        };
        let why =
            header(response, "x-error-message").map_or(String::new(), |why| format!(" ({})", escape(why)));
        Err(failure(url, format!("the server answered {status}{why}{advice}")))
    }

    /// What to do about a repository that is refused or hidden.
    pub fn access_advice(&self) -> String {
        match self.options.token {
            Some(_) => format!(
                "check the name, and that {} is still valid and gives access",
                self.options.token_origin()
            ),
            None if self.options.withholds_token => {
                "check the name, or unset HF_HUB_DISABLE_IMPLICIT_TOKEN if the repository is private or gated"
                    .into()
            }
            None => "check the name, or set HF_TOKEN if the repository is private or gated".into(),
        }
    }
}

/// The wait in `Retry-After: 55`, or in `RateLimit: "resolvers";r=0;t=55`, where `r` is the requests that remain.
fn asked_wait(response: &Response<Body>) -> Option<Duration> {
    let until_reset = |limit: &str| {
        let value =
            |key| limit.split(';').find_map(|part| part.trim().strip_prefix(key)?.parse::<u64>().ok());
        value("t=").filter(|_| value("r=").is_none_or(|remaining| remaining == 0))
    };
    let resets =
        header(response, "ratelimit").into_iter().flat_map(|list| list.split(',')).filter_map(until_reset);
    resets
        .chain(header(response, "retry-after").and_then(|text| text.trim().parse().ok()))
        .max()
        .map(Duration::from_secs)
}

fn read_roots(path: &Path) -> Result<RootCerts> {
    let pem = fs::read(path).map_err(|cause| Error::io(path, cause))?;
    let mut certificates = Vec::new();
    for item in parse_pem(&pem) {
        if let PemItem::Certificate(certificate) =
            item.map_err(|error| Error::format(path, error.to_string()))?
        {
            certificates.push(certificate);
        }
    }
    if certificates.is_empty() {
        return Err(Error::format(path, "the certificate file holds no PEM certificate"));
    }
    Ok(RootCerts::new_with_certs(&certificates))
}

/// The scheme, host and port of an http or https address.
fn origin(url: &str) -> Option<String> {
    let uri: Uri = url.parse().ok()?;
    let scheme = uri.scheme_str().filter(|scheme| matches!(*scheme, "http" | "https"))?;
    Some(format!("{scheme}://{}", uri.authority()?).to_ascii_lowercase())
}

fn is_secure(url: &str) -> bool {
    origin(url).is_some_and(|origin| origin.starts_with("https:"))
}

/// The address that a `Location` header means, when it answers a request for `base`.
fn resolve(base: &str, location: &str) -> Option<String> {
    let url = if location.starts_with("//") {
        format!("{}:{location}", base.split_once(':')?.0)
    } else if location.starts_with('/') {
        origin(base)? + location
    } else {
        location.to_owned()
    };
    origin(&url).map(|_| url)
}

/// Percent-encodes a path.
fn encode(path: &str) -> String {
    let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"-._~/".contains(&byte);
    path.bytes()
        .map(|byte| if is_plain(byte) { char::from(byte).into() } else { format!("%{byte:02X}") })
        .collect()
}
