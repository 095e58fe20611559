//! `piebald serve`: OpenAI's API over HTTP. `docs/serve.md` describes it.
//!
//! A request goes from `http` through `request` to `service`, whose thread runs the scheduler. There its `answer` picks
//! tokens and parses their text, and `reply` writes that as JSON.

pub mod answer;
mod conversation;
pub mod failure;
mod fields;
mod form;
mod grammar;
mod http;
mod metrics;
pub mod parser;
mod picker;
pub mod reply;
mod request;
pub mod service;
mod stops;
mod style;
mod vocabulary;

use std::hash::{BuildHasher, RandomState};
use std::io;
use std::net::{SocketAddr, ToSocketAddrs};
use std::time::{Duration, SystemTime};

use axum::serve::ListenerExt;
use piebald::{Error, Result};
use tokio::net::TcpSocket;
use tokio::runtime::{self, Runtime};
use tokio::sync::{Semaphore, oneshot};

use crate::{console, interrupt, values::count_in};
use http::Server;
use service::{Service, ServiceOptions};

/// Templates and grammars recurse as deep as a request is nested, and as far as a schema's references lead.
const STACK_BYTES: usize = 64 << 20;
/// How long clients have to take their last bytes, once the engine has stopped.
const LAST_BYTES_TIME: Duration = Duration::from_secs(2);

#[derive(clap::Args)]
pub struct Args {
    /// The address to listen on
    #[arg(long, default_value = "127.0.0.1")]
    host: String,
    /// The port, or 0 for any that is free
    #[arg(long, default_value_t = 8080)]
    port: u16,
    /// The most requests that are answered at once, also -np. They share the context, which is 16384 without -c
    #[arg(long, value_name = "N", default_value_t = 4, allow_negative_numbers = true, value_parser = count_in(1..=256))]
    parallel: usize,
    /// The most requests that wait beyond those
    #[arg(long, value_name = "N", default_value_t = 64, allow_negative_numbers = true, value_parser = count_in(0..=65536))]
    max_queue: usize,
    /// The key that clients must send
    #[arg(long, value_name = "KEY", env = "PIEBALD_API_KEY", hide_env_values = true, value_parser = key)]
    api_key: Option<String>,
    /// Sites whose pages may call the server, such as http://localhost:3000, or * for all
    #[arg(long, value_name = "ORIGIN,...", value_delimiter = ',', value_parser = origin)]
    allow_origin: Vec<String>,
    /// The model's name in the API [default: that of -m, without its folder]
    #[arg(long, value_name = "NAME")]
    alias: Option<String>,
    #[command(flatten)]
    service: ServiceOptions,
}

fn key(text: &str) -> Result<String, &'static str> {
    let key = text.trim();
    let is_fit = !key.is_empty() && key.chars().all(|character| character.is_ascii_graphic());
    if is_fit { Ok(key.into()) } else { Err("a key is one word of ASCII letters, digits and signs") }
}

/// An origin as browsers spell it.
fn origin(text: &str) -> Result<String, &'static str> {
    let origin = text.trim().trim_end_matches('/').to_ascii_lowercase();
    let is_fit = origin == "*" || origin.split_once("://").is_some_and(|(_, host)| !host.contains('/'));
    if is_fit { Ok(origin) } else { Err("an origin has a scheme and no path, as http://localhost:3000 does") }
}

impl Args {
    pub fn run(self) -> Result<()> {
        let place = format!("--host {} --port {}", self.host, self.port);
        // A port that is taken shows before the minutes of loading. Clients are refused until those are over.
        let socket = self.bind().map_err(|cause| Error::io(&place, cause))?;
        let service = Service::start(&self.service, self.parallel, false)?;
        let path = &self.service.model.model;
        let name = path.file_name().unwrap_or(path.as_os_str()).to_string_lossy();
        let server = Server {
            service,
            model: self.alias.unwrap_or_else(|| name.trim_end_matches(".gguf").into()),
            started: now(),
            api_key: self.api_key,
            origins: self.allow_origin,
            places: Semaphore::new(self.parallel + self.max_queue),
        };
        let runtime = start_runtime()?;
        let served = runtime.block_on(listen(socket, Box::leak(Box::new(server))));
        runtime.shutdown_background();
        served.map_err(|cause| Error::io(place, cause))?
    }

    fn bind(&self) -> io::Result<TcpSocket> {
        let addresses = (self.host.trim_matches(['[', ']']), self.port).to_socket_addrs()?;
        let address = addresses.min_by_key(SocketAddr::is_ipv6).ok_or(io::ErrorKind::AddrNotAvailable)?;
        let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
        socket.set_reuseaddr(true)?;
        socket.bind(address)?;
        if !address.ip().to_canonical().is_loopback() && self.api_key.is_none() {
            console::warn(format_args!(
                "anyone who can reach {} can use the model; --api-key sets a key",
                address.ip()
            ));
        }
        Ok(socket)
    }
}

/// Serves until a signal comes, and gives how the service ended.
async fn listen(socket: TcpSocket, server: &'static Server) -> io::Result<Result<()>> {
    interrupt::defer();
    let listener = socket.listen(1024)?;
    let (address, Server { model, service, .. }) = (listener.local_addr()?, server);
    // Without this, a token would wait for the client to acknowledge the one before.
    let listener = listener.tap_io(|connection| drop(connection.set_nodelay(true)));
    let (close, closed) = oneshot::channel::<()>();
    let serving =
        axum::serve(listener, http::router(server)).with_graceful_shutdown(async { drop(closed.await) });
    let serving = tokio::spawn(serving.into_future());
    console::note(format_args!(
        "serving {model} at http://{address}/v1, with a context of {} tokens",
        service.context
    ));

    signalled().await;
    console::note("stopping");
    drop(close);
    let outcome = tokio::task::spawn_blocking(|| service.stop()).await?;
    tokio::time::timeout(LAST_BYTES_TIME, serving).await.ok();
    // That is how a server is meant to end.
    interrupt::dismiss();
    Ok(outcome)
}

/// Waits for a signal that has been deferred.
pub async fn signalled() {
    while !interrupt::is_pending() {
        tokio::time::sleep(Duration::from_millis(20)).await;
    }
}

/// One thread for the connections. Two more read requests, which bounds the memory that tokenizing takes.
pub fn start_runtime() -> Result<Runtime> {
    let mut builder = runtime::Builder::new_current_thread();
    builder.enable_all().max_blocking_threads(2).thread_stack_size(STACK_BYTES);
    builder.build().map_err(|cause| Error::io("the server's threads", cause))
}

fn random() -> u64 {
    RandomState::new().hash_one(())
}

/// In Unix time.
fn now() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().map_or(0, |time| time.as_secs())
}
