//! A `llama-server` of a test's own, or ggml's RPC server, on a free port of this machine.

use std::{
    fs,
    io::Read,
    net::TcpListener,
    process::{Child, Command},
    thread,
    time::Duration,
};

use serde_json::Value;
use tempfile::NamedTempFile;

/// It is stopped when the test ends, however it does.
pub struct Server {
    process: Child,
    port: u16,
    log: NamedTempFile,
}

impl Server {
    /// Runs a command line that lacks only the address.
    pub fn start(command: &mut Command) -> Self {
        Self::start_until(command, "listening on")
    }

    /// As [`start`](Self::start), for a program that prints `greeting` once it has its port.
    pub fn start_until(command: &mut Command, greeting: &str) -> Self {
        let port = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
        let log = NamedTempFile::new().unwrap();
        let [stdout, stderr] = [(); 2].map(|()| log.as_file().try_clone().unwrap());
        command.args(["--host", "127.0.0.1", "--port", &port.to_string()]).stdout(stdout).stderr(stderr);
        let mut server = Self { process: command.spawn().unwrap(), port, log };
        // Nothing is sent until this very process says that the port is its own.
        while !server.log().contains(greeting) {
            assert!(server.process.try_wait().unwrap().is_none(), "{}", server.log());
            thread::sleep(Duration::from_millis(100));
        }
        server
    }

    /// All that it has printed.
    pub fn log(&self) -> String {
        String::from_utf8_lossy(&fs::read(&self.log).unwrap()).into_owned()
    }

    pub fn address(&self) -> String {
        format!("127.0.0.1:{}", self.port)
    }

    /// The main memory that it occupies.
    pub fn resident_kib(&self) -> u64 {
        let status = fs::read_to_string(format!("/proc/{}/status", self.process.id())).unwrap();
        status.split_once("VmRSS:").unwrap().1.split_whitespace().next().unwrap().parse().unwrap()
    }

    pub fn post(&self, route: &str, request: &Value) -> Value {
        serde_json::from_reader(self.stream(route, request)).unwrap()
    }

    /// The reply as it comes. Dropping it hangs up.
    pub fn stream(&self, route: &str, request: &Value) -> impl Read + use<> {
        let client = ureq::Agent::from(ureq::Agent::config_builder().proxy(None).build());
        let reply = client.post(format!("http://{}/{route}", self.address())).send(request.to_string());
        let end_of_log = || self.log().lines().rev().take(60).collect::<Vec<_>>().join("\n");
        reply.unwrap_or_else(|error| panic!("{request}: {error}\n{}", end_of_log())).into_body().into_reader()
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.process.kill().and_then(|()| self.process.wait()).ok();
    }
}
