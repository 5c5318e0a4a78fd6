//! The hub's client, against a server of the test's own on the loopback interface.

use crate::{models::*, support::*};
use oxyfuse::{hub::Repo, prelude::*};
use std::{
    env, fs,
    hash::{DefaultHasher, Hash, Hasher},
    io::{BufRead, BufReader, Write},
    net::{TcpListener, TcpStream},
    path::Path,
    sync::{
        Mutex,
        atomic::{AtomicBool, Ordering},
    },
};

const COMMIT: &str = "0123456789abcdef0123456789abcdef01234567";

static REQUESTS: Mutex<Vec<String>> = Mutex::new(Vec::new());
static IS_DOWN: AtomicBool = AtomicBool::new(false);

/// Serves each fixture as `OWNER/FIXTURE`. The owner says how to behave.
fn answer(mut stream: TcpStream) {
    let lines: Vec<String> =
        BufReader::new(&stream).lines().map_while(Result::ok).take_while(|line| !line.is_empty()).collect();
    if IS_DOWN.load(Ordering::SeqCst) {
        return;
    }
    REQUESTS.lock().unwrap().push(lines[0].clone());
    let [method, path, _] = lines[0].split(' ').collect::<Vec<_>>()[..] else { panic!("{lines:?}") };
    let [_, owner, name, _, revision, file] = path.split('/').collect::<Vec<_>>()[..] else { panic!("{path}") };
    let has_token = lines.iter().any(|line| line.eq_ignore_ascii_case("authorization: Bearer sesame"));
    let body = fs::read(format!("{FIXTURES}/{name}/{file}")).unwrap_or_default();
    let mut hasher = DefaultHasher::new();
    body.hash(&mut hasher);
    let tag = if owner == "odd" { "../tag".to_owned() } else { format!("{:040x}", hasher.finish()) };
    let (version, moved) =
        (format!("X-Repo-Commit: {COMMIT}\r\n"), format!("Location: /good/{name}/resolve/{revision}/{file}\r\n"));
    let (status, headers, sent) = match owner {
        "gated" if !has_token => (401, String::new(), 0),
        "failing" => (500, String::new(), 0),
        _ if body.is_empty() || (owner == "bare" && file != "config.json") => (404, String::new(), 0),
        "renamed" => (307, moved, 0),
        "linked" => (302, format!("{version}{moved}X-Linked-ETag: \"{tag}\"\r\nETag: \"other\"\r\n"), 0),
        _ => (200, format!("{version}ETag: W/\"{tag}\"\r\n"), body.len()),
    };
    // A client hangs up as soon as it has seen where a redirect leads.
    _ = write!(stream, "HTTP/1.1 {status} Status\r\n{headers}Content-Length: {sent}\r\nConnection: close\r\n\r\n");
    if method == "GET" {
        stream.write_all(&body[..if owner == "cut" { sent / 2 } else { sent }]).unwrap();
    }
}

/// Gives `body` the value of `HF_HOME`.
fn with_server(token: &str, body: impl FnOnce(&Path)) {
    alone(&[("HF_TOKEN", token), ("HF_HUB_CACHE", ""), ("NO_PROXY", "127.0.0.1")], || {
        let (listener, home) = (TcpListener::bind("127.0.0.1:0").unwrap(), tempfile::tempdir().unwrap());
        // SAFETY: the test has its process to itself, and has started no thread.
        unsafe {
            env::set_var("HF_ENDPOINT", format!("http://{}/", listener.local_addr().unwrap()));
            env::set_var("HF_HOME", home.path());
        }
        std::thread::spawn(move || listener.incoming().flatten().for_each(answer));
        body(home.path());
    });
}

fn requests() -> Vec<String> {
    std::mem::take(&mut REQUESTS.lock().unwrap())
}

#[test]
fn a_model_is_downloaded_once_into_the_usual_layout() {
    with_server("", |home| {
        for name in ["gpt2", "llama"] {
            let (repo, cache) = (Repo::new(&format!("good/{name}")), home.join(format!("hub/models--good--{name}")));
            let folder = repo.download().unwrap();
            assert_eq!(folder, cache.join("snapshots").join(COMMIT));
            assert_eq!(fs::read_to_string(cache.join("refs/main")).unwrap(), COMMIT);
            let count = |folder: &Path| fs::read_dir(folder).unwrap().count();
            assert_eq!([count(&folder), count(&cache.join("blobs"))], [count(&Path::new(FIXTURES).join(name)); 2]);
            let logits =
                open(name == "gpt2", &folder, on_best()).unwrap().forward(&expected(name, "ids").to(Device::best()));
            assert_same(&logits, &expected(name, "logits"), 2e-5);

            requests();
            assert_eq!(repo.download().unwrap(), folder);
            assert_eq!(requests(), [format!("HEAD /good/{name}/resolve/main/config.json HTTP/1.1")]);
            assert_eq!(repo.clone().revision(COMMIT).download().unwrap(), folder);
            assert!(requests().is_empty());
            IS_DOWN.store(true, Ordering::SeqCst);
            assert_eq!(repo.download().unwrap(), folder);
            assert!(matches!(repo.download_file("tokenizer.json"), Err(Error::Download { .. })));
            IS_DOWN.store(false, Ordering::SeqCst);
        }
    });
}

#[test]
fn pytorchs_weights_and_the_stop_tokens_are_downloaded_too() {
    with_server("", |_| {
        let model = open(false, Repo::new("good/llama_bin").download().unwrap(), on_best()).unwrap();
        assert_same(&model.forward(&expected("llama", "ids").to(Device::best())), &expected("llama", "logits"), 2e-5);
        assert_eq!(model.stop_tokens(), [2, 15]);
    });
}

#[test]
fn redirects_are_followed_and_the_token_is_sent() {
    with_server("sesame\n", |_| {
        for owner in ["renamed", "linked", "gated"] {
            let path = Repo::new(&format!("{owner}/gpt2")).download_file("model.safetensors").unwrap();
            assert_eq!(fs::read(path).unwrap(), fs::read(format!("{FIXTURES}/gpt2/model.safetensors")).unwrap());
        }
    });
}

#[test]
fn a_failure_names_the_address_and_the_cause_and_leaves_no_part_of_a_file() {
    with_server("", |home| {
        let cases = [
            ("good/absent", "no such model"),
            ("gated/gpt2", "needs HF_TOKEN"),
            ("failing/gpt2", "answered 500"),
            ("bare/gpt2", "no safetensors weights"),
            ("odd/gpt2", "no commit and file hash"),
            ("cut/gpt2", "copying it to"),
            ("../gpt2", "`owner/name`"),
            ("a/b/c", "`owner/name`"),
        ];
        for (name, cause) in cases {
            let message = Repo::new(name).download().unwrap_err().to_string();
            assert!(
                message.starts_with("http://127.0.0.1") && message.contains(name) && message.contains(cause),
                "{message}"
            );
        }
        assert_eq!(fs::read_dir(home.join("hub/models--cut--gpt2/blobs")).unwrap().count(), 0);
        assert!(
            Repo::new("good/gpt2").download_file("../config.json").unwrap_err().to_string().contains("is named in")
        );
    });
}
