//! A hub of the test's own on the loopback interface, and a store for its large files on another port.

use crate::{models::FIXTURES, support::alone};
use ring::digest::{SHA1_FOR_LEGACY_USE_ONLY, SHA256, digest};
use std::{
    env, fs,
    io::{BufRead, BufReader, Write},
    net::{SocketAddr, TcpListener, TcpStream},
    path::Path,
    sync::{
        Mutex,
        atomic::{AtomicUsize, Ordering},
    },
};

pub const COMMIT: &str = "0123456789abcdef0123456789abcdef01234567";

/// The status that the hub gives in place of its next answers, and to how many. With 0 it hangs up.
static OUTAGE: Mutex<(u16, usize)> = Mutex::new((0, 0));
/// How many more bytes of files are sent before every answer breaks off.
pub static ALLOWANCE: AtomicUsize = AtomicUsize::new(usize::MAX);
static REQUESTS: Mutex<Vec<Request>> = Mutex::new(Vec::new());

#[derive(Debug)]
pub struct Request {
    /// The method and the path.
    pub line: String,
    pub token: Option<String>,
    pub start: usize,
    pub is_to_store: bool,
}

pub fn fail(status: u16, answers: usize) {
    *OUTAGE.lock().unwrap() = (status, answers);
}

/// Those since the last call.
pub fn requests() -> Vec<Request> {
    std::mem::take(&mut REQUESTS.lock().unwrap())
}

fn tag(file: &str, body: &[u8]) -> String {
    let hash = match file.ends_with(".json") {
        true => digest(&SHA1_FOR_LEGACY_USE_ONLY, &[format!("blob {}\0", body.len()).as_bytes(), body].concat()),
        false => digest(&SHA256, body),
    };
    hash.as_ref().iter().map(|byte| format!("{byte:02x}")).collect()
}

/// Serves each fixture as `OWNER/FIXTURE`. The owner says how to behave.
fn answer(mut stream: TcpStream, store: SocketAddr) {
    let lines: Vec<String> =
        BufReader::new(&stream).lines().map_while(Result::ok).take_while(|line| !line.is_empty()).collect();
    let header = |start: &str| lines.iter().find_map(|line| Some(line.to_lowercase().strip_prefix(start)?.to_owned()));
    let [method, path, _] = lines[0].split(' ').collect::<Vec<_>>()[..] else { panic!("{lines:?}") };
    let [_, owner, name, _, revision, file] = path.split('/').collect::<Vec<_>>()[..] else { panic!("{path}") };
    let token = header("authorization: bearer ");
    let start = header("range: bytes=").map_or(0, |range| range.trim_end_matches('-').parse().unwrap());
    let (has_token, is_to_store) = (token.as_deref() == Some("sesame"), stream.local_addr().unwrap() == store);
    REQUESTS.lock().unwrap().push(Request { line: format!("{method} {path}"), token, start, is_to_store });
    let outage = match &mut *OUTAGE.lock().unwrap() {
        (_, 0) => None,
        (status, left) => {
            *left -= 1;
            Some(*status)
        }
    };

    let mut body = fs::read(format!("{FIXTURES}/{name}/{file}")).unwrap_or_default();
    let is_hidden = (owner == "bare" && file != "config.json") || (owner, file) == ("sharded", "pytorch_model.bin");
    let (tag, size) = (if owner == "odd" { "../tag".to_owned() } else { tag(file, &body) }, body.len());
    let linked = format!("X-Linked-ETag: \"{tag}\"\r\nX-Linked-Size: {size}\r\nETag: \"other\"\r\n");
    let moved = |to: &str| format!("Location: {to}/{name}/resolve/{revision}/{file}\r\n");
    let (commit, own) = (format!("X-Repo-Commit: {COMMIT}\r\n"), format!("ETag: W/\"{tag}\"\r\n"));
    let (status, headers) = match (outage, owner) {
        (Some(0), _) => return,
        (Some(429), _) => (429, "RateLimit: \"resolvers\";r=0;t=1\r\n".to_owned()),
        (Some(status), _) => (status, String::new()),
        (_, "gated") if !has_token => (401, String::new()),
        (_, "failing") => (500, String::new()),
        (_, "limited") => (429, "Retry-After: 86400\r\n".to_owned()),
        _ if body.is_empty() || is_hidden => (404, String::new()),
        (_, "renamed") => (307, moved("/gated")),
        (_, "mirrored") => (308, moved(&format!("//{store}/good"))),
        (_, "linked") => (302, commit + &linked + &moved(&format!("http://{store}/patchy"))),
        _ => (if start > 0 && owner != "rangeless" { 206 } else { 200 }, commit + &own),
    };
    body = match (status, method, owner) {
        (200, "GET", "tampered") => body.iter().map(|byte| byte ^ 1).collect(),
        (200, "GET", "long") => body.repeat(2),
        (200 | 206, "GET", "short") => body[start..size - 1].to_vec(),
        (200, ..) => body,
        (206, ..) => body.split_off(start),
        _ => Vec::new(),
    };
    let len = body.len();
    // A client hangs up as soon as it has seen where a redirect leads.
    let _ = write!(stream, "HTTP/1.1 {status} Status\r\n{headers}Content-Length: {len}\r\nConnection: close\r\n\r\n");
    if method == "GET" {
        let is_cut = owner == "patchy" || (owner == "rangeless" && start == 0);
        let sent = len.min(if is_cut { size / 8 } else { len }).min(ALLOWANCE.load(Ordering::SeqCst));
        ALLOWANCE.fetch_sub(sent, Ordering::SeqCst);
        let _ = stream.write_all(&body[..sent]);
    }
}

/// Runs `body` in a process of its own and a new home folder, which it is given. `HF_HOME` is `~/hf`.
pub fn with_server(environment: &[(&str, &str)], body: impl FnOnce(&Path)) {
    let unset = "HF_TOKEN HUGGING_FACE_HUB_TOKEN HF_TOKEN_PATH HF_HUB_DISABLE_IMPLICIT_TOKEN HF_HUB_CACHE \
        HUGGINGFACE_HUB_CACHE XDG_CACHE_HOME HF_HUB_OFFLINE TRANSFORMERS_OFFLINE";
    let usual = unset.split(' ').map(|name| (name, "")).chain([("HF_HOME", "~/hf"), ("NO_PROXY", "127.0.0.1")]);
    alone(&usual.chain(environment.iter().copied()).collect::<Vec<_>>(), || {
        let (listeners, home) =
            ([(); 2].map(|()| TcpListener::bind("127.0.0.1:0").unwrap()), tempfile::tempdir().unwrap());
        let [hub, store] = listeners.each_ref().map(|listener| listener.local_addr().unwrap());
        // SAFETY: the test has its process to itself, and has started no thread.
        unsafe {
            env::set_var("HF_ENDPOINT", format!("http://{hub}/"));
            env::set_var(if cfg!(windows) { "USERPROFILE" } else { "HOME" }, home.path());
        }
        for listener in listeners {
            std::thread::spawn(move || listener.incoming().flatten().for_each(|stream| answer(stream, store)));
        }
        body(home.path());
    });
}
