//! A stand-in for the hub on two loopback ports: the hub itself, and the storage that it redirects
//! large files to.

use std::{
    collections::BTreeMap,
    io::{BufRead, BufReader, Write},
    net::{TcpListener, TcpStream},
    sync::{Arc, Mutex, MutexGuard},
    thread::{self, JoinHandle},
};

use aws_lc_rs::digest::{SHA1_FOR_LEGACY_USE_ONLY, SHA256, digest};

pub const COMMIT: &str = "0123456789abcdef0123456789abcdef01234567";

#[derive(Default)]
pub struct State {
    /// The files of the one repository, `owner/repo`.
    pub files: BTreeMap<String, Vec<u8>>,
    /// The token that the hub demands.
    pub token: Option<&'static str>,
    /// Storage drops each connection after this many bytes.
    pub bytes_per_connection: Option<usize>,
    /// Storage sends nothing from this offset on.
    pub stops_at: Option<usize>,
    pub ignores_ranges: bool,
    pub corrupts: bool,
    /// How many more requests get "503 Service Unavailable".
    pub busy_for: usize,
    /// The header with which the next request gets "429 Too Many Requests".
    pub rate_limit: Option<&'static str>,
    pub requests: Vec<Request>,
    stopped: bool,
}

#[derive(Debug)]
pub struct Request {
    pub method: String,
    pub path: String,
    pub token: Option<String>,
    pub start: usize,
}

pub struct MockHub {
    state: Arc<Mutex<State>>,
    /// The address and thread of the hub, then of the storage.
    servers: Vec<(String, JoinHandle<()>)>,
}

/// Weights are kept in Git LFS, and known by their SHA-256. Other files are known by Git's hash.
fn is_large(name: &str) -> bool {
    !name.ends_with(".json")
}

pub fn etag(name: &str, bytes: &[u8]) -> String {
    let hash = if is_large(name) {
        digest(&SHA256, bytes)
    } else {
        digest(&SHA1_FOR_LEGACY_USE_ONLY, &[format!("blob {}\0", bytes.len()).as_bytes(), bytes].concat())
    };
    hash.as_ref().iter().map(|byte| format!("{byte:02x}")).collect()
}

impl MockHub {
    pub fn start(files: &[(&str, &[u8])]) -> Self {
        let files = files.iter().map(|&(name, bytes)| (name.to_owned(), bytes.to_vec())).collect();
        let state = Arc::new(Mutex::new(State { files, ..State::default() }));
        let listeners = [(); 2].map(|()| TcpListener::bind("127.0.0.1:0").unwrap());
        let storage = listeners[1].local_addr().unwrap().to_string();
        let servers = listeners.map(|listener| {
            let (address, state, storage) = (listener.local_addr().unwrap(), state.clone(), storage.clone());
            (address.to_string(), thread::spawn(move || serve(&listener, &state, &storage)))
        });
        Self { state, servers: servers.into() }
    }

    pub fn endpoint(&self) -> String {
        format!("http://{}/", self.servers[0].0)
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(|poisoned| poisoned.into_inner())
    }
}

impl Drop for MockHub {
    fn drop(&mut self) {
        self.state().stopped = true;
        for (address, thread) in self.servers.drain(..) {
            let _ = TcpStream::connect(address);
            let _ = thread.join();
        }
    }
}

fn serve(listener: &TcpListener, state: &Mutex<State>, storage: &str) {
    for mut stream in listener.incoming().flatten() {
        let mut state = state.lock().unwrap();
        if state.stopped {
            return;
        }
        let request = read_request(&stream);
        let (head, len, body) = state.answer(&request, storage);
        let _ = write!(stream, "HTTP/1.1 {head}\r\nConnection: close\r\nContent-Length: {len}\r\n\r\n");
        if request.method == "GET" {
            let _ = stream.write_all(&body);
        }
        state.requests.push(request);
    }
}

fn read_request(stream: &TcpStream) -> Request {
    let lines: Vec<_> =
        BufReader::new(stream).lines().map(Result::unwrap).take_while(|l| !l.is_empty()).collect();
    let words: Vec<_> = lines[0].split(' ').collect();
    let after = |prefix| lines.iter().find_map(|line| line.strip_prefix(prefix));
    Request {
        method: words[0].into(),
        path: words[1].replace("%20", " "),
        token: after("authorization: Bearer ").map(String::from),
        start: after("range: bytes=").map_or(0, |range| range.trim_end_matches('-').parse().unwrap()),
    }
}

/// The status with any headers, the length that is promised, and the body that is sent.
type Answer = (String, usize, Vec<u8>);

fn answer(head: impl Into<String>, body: &[u8]) -> Answer {
    (head.into(), body.len(), body.to_vec())
}

impl State {
    fn answer(&mut self, request: &Request, storage: &str) -> Answer {
        if self.busy_for > 0 {
            self.busy_for -= 1;
            return answer("503 Service Unavailable", b"");
        }
        if let Some(header) = self.rate_limit.take() {
            return answer(format!("429 Too Many Requests\r\n{header}"), b"");
        }
        if request.token.as_deref() == Some("expired") {
            return answer("401 Unauthorized\r\nX-Error-Message: the token has expired", b"");
        }
        if let Some(name) = request.path.strip_prefix("/storage/") {
            return self.answer_from_storage(name, request.start);
        }
        if self.token.is_some() && self.token != request.token.as_deref() {
            return answer("401 Unauthorized", b"");
        }
        if request.path == "/api/models/owner/repo" {
            let siblings: Vec<_> =
                self.files.keys().map(|name| serde_json::json!({ "rfilename": name })).collect();
            return answer("200 OK", serde_json::json!({ "siblings": siblings }).to_string().as_bytes());
        }
        if let Some(name) = request.path.strip_prefix("/api/resolve-cache/") {
            return answer(
                format!("200 OK\r\nETag: W/\"{}\"", etag(name, &self.files[name])),
                &self.files[name],
            );
        }
        let name = request.path.strip_prefix("/owner/repo/resolve/").and_then(|rest| rest.split_once('/'));
        let Some((name, bytes)) = name.and_then(|(_, name)| self.files.get_key_value(name)) else {
            return answer("404 Not Found", b"");
        };
        let (commit, link) = (format!("X-Repo-Commit: {COMMIT}"), name.replace(' ', "%20"));
        if !is_large(name) {
            return answer(format!("307 Moved\r\n{commit}\r\nLocation: /api/resolve-cache/{link}"), b"");
        }
        let linked = format!("X-Linked-ETag: \"{}\"\r\nX-Linked-Size: {}", etag(name, bytes), bytes.len());
        answer(
            format!("302 Found\r\n{commit}\r\n{linked}\r\nLocation: http://{storage}/storage/{link}"),
            b"moved",
        )
    }

    fn answer_from_storage(&self, name: &str, start: usize) -> Answer {
        let mut bytes = self.files[name].clone();
        bytes[0] ^= u8::from(self.corrupts);
        let (len, start) = (bytes.len(), if self.ignores_ranges { 0 } else { start });
        let head = match start {
            0 => "200 OK".into(),
            _ => format!("206 Partial Content\r\nContent-Range: bytes {start}-{}/{len}", len - 1),
        };
        let end = len.min(self.stops_at.unwrap_or(len)).min(start + self.bytes_per_connection.unwrap_or(len));
        (head, len - start, bytes[start..end].to_vec())
    }
}
