//! The hub's client, against a server of the test's own.

use crate::{models::*, server::*, support::*};
use oxyfuse::{hub::Repo, prelude::*};
use std::{
    fs,
    path::{Path, PathBuf},
    sync::atomic::Ordering,
    time::{Duration, Instant},
};

const WEIGHTS: &str = "model.safetensors";

fn count(folder: &Path) -> usize {
    fs::read_dir(folder).unwrap().count()
}

fn weights_of(owner: &str) -> Result<PathBuf> {
    let path = Repo::new(&format!("{owner}/gpt2")).download_file(WEIGHTS)?;
    assert!(fs::read(&path).unwrap() == fs::read(format!("{FIXTURES}/gpt2/{WEIGHTS}")).unwrap());
    Ok(path)
}

/// Where each download since the last call was asked to start.
fn starts() -> Vec<usize> {
    requests().iter().filter(|request| request.line.starts_with("GET")).map(|request| request.start).collect()
}

#[test]
fn a_model_is_downloaded_once_into_the_usual_layout() {
    with_server(&[], |home| {
        for name in ["gpt2", "llama"] {
            let (repo, cache) = (Repo::new(&format!("good/{name}")), home.join(format!("hf/hub/models--good--{name}")));
            let folder = repo.download().unwrap();
            assert_eq!(folder, cache.join("snapshots").join(COMMIT));
            assert_eq!(fs::read_to_string(cache.join("refs/main")).unwrap(), COMMIT);
            assert_eq!([count(&folder), count(&cache.join("blobs"))], [count(&Path::new(FIXTURES).join(name)); 2]);
            let logits =
                open(name == "gpt2", &folder, on_best()).unwrap().forward(&expected(name, "ids").to(Device::best()));
            assert_same(&logits, &expected(name, "logits"), 2e-5);

            requests();
            assert_eq!(repo.download().unwrap(), folder);
            let lines: Vec<String> = requests().into_iter().map(|request| request.line).collect();
            assert_eq!(lines, [format!("HEAD /good/{name}/resolve/main/config.json")]);
            assert_eq!(repo.clone().revision(COMMIT).download().unwrap(), folder);
            assert!(requests().is_empty());
        }
    });
}

#[test]
fn pytorchs_weights_and_the_stop_tokens_are_downloaded_too() {
    with_server(&[], |_| {
        for (owner, files) in [("good", 3), ("sharded", 5)] {
            let folder = Repo::new(&format!("{owner}/llama_bin")).download().unwrap();
            let (model, ids) = (open(false, &folder, on_best()).unwrap(), expected("llama", "ids").to(Device::best()));
            assert_same(&model.forward(&ids), &expected("llama", "logits"), 2e-5);
            assert_eq!((model.stop_tokens(), count(&folder)), (&[2, 15][..], files));
        }
    });
}

#[test]
fn the_cache_serves_at_once_when_the_server_fails_or_refuses() {
    with_server(&[], |home| {
        let repos = ["good/gpt2", "good/llama", "sharded/llama_bin"].map(Repo::new);
        let folders = repos.each_ref().map(|repo| repo.download().unwrap());
        // As in a cache that never asked for the optional files.
        fs::remove_dir_all(home.join("hf/hub/models--good--gpt2/.no_exist")).unwrap();
        for status in [0, 401, 403, 429, 500, 503] {
            requests();
            fail(status, usize::MAX);
            assert_eq!(repos.each_ref().map(|repo| repo.download().unwrap()), folders);
            assert_eq!(requests().len(), 4);
        }
        fail(403, usize::MAX);
        assert!(matches!(repos[0].download_file("tokenizer.json"), Err(Error::Download { .. })));
    });
}

#[test]
fn offline_the_cache_serves_and_nothing_is_asked() {
    with_server(&[("HF_HUB_OFFLINE", "true")], |home| {
        assert!(weights_of("good").unwrap_err().to_string().contains("not in the cache, and HF_HUB_OFFLINE"));
        let cache = home.join("hf/hub/models--good--gpt2");
        let folder = cache.join("snapshots").join(COMMIT);
        [&folder, &cache.join("refs")].into_iter().for_each(|folder| fs::create_dir_all(folder).unwrap());
        fs::write(cache.join("refs/main"), COMMIT).unwrap();
        for file in ["config.json", WEIGHTS] {
            fs::copy(format!("{FIXTURES}/gpt2/{file}"), folder.join(file)).unwrap();
        }
        assert_eq!(Repo::new("good/gpt2").download().unwrap(), folder);
        assert!(requests().is_empty());
    });
}

/// The token that is sent when the home folder has three files of one.
fn check_token(environment: &[(&str, &str)], expected: Option<&str>) {
    with_server(environment, |home| {
        for (file, token) in [("hf/token", "home"), ("xdg/huggingface/token", "xdg"), ("keys/token", "named")] {
            fs::create_dir_all(home.join(file).parent().unwrap()).unwrap();
            fs::write(home.join(file), format!("{token}\r\n")).unwrap();
        }
        weights_of("good").unwrap();
        assert_eq!(requests().iter().map(|request| request.token.as_deref()).collect::<Vec<_>>(), [expected; 2]);
    });
}

#[test]
fn the_token_of_a_login_is_sent() {
    check_token(&[], Some("home"));
}

#[test]
fn the_token_is_found_under_xdg_cache_home() {
    check_token(&[("HF_HOME", ""), ("XDG_CACHE_HOME", "~/xdg")], Some("xdg"));
}

#[test]
fn hf_token_path_wins_over_hf_home() {
    check_token(&[("HF_TOKEN_PATH", "~/keys/token")], Some("named"));
}

#[test]
fn hf_token_wins_over_any_file() {
    check_token(&[("HF_TOKEN_PATH", "~/keys/token"), ("HF_TOKEN", "given")], Some("given"));
}

#[test]
fn the_token_can_be_withheld() {
    check_token(&[("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1")], None);
}

#[test]
fn redirects_are_followed_and_only_the_hub_gets_the_token() {
    with_server(&[("HF_TOKEN", "sesame\n")], |_| {
        for (owner, leaves) in [("gated", false), ("renamed", false), ("linked", true), ("mirrored", true)] {
            weights_of(owner).unwrap();
            let requests = requests();
            assert_eq!(requests.iter().any(|request| request.is_to_store), leaves);
            assert!(requests.iter().all(|request| request.token.is_none() == request.is_to_store), "{requests:?}");
        }
    });
}

#[test]
fn a_passing_failure_is_tried_again_after_the_wait_that_is_asked_for() {
    with_server(&[], |_| {
        for (status, least) in [(0, 0), (503, 0), (429, 2)] {
            fail(status, 2);
            let start = Instant::now();
            weights_of(&format!("good{status}")).unwrap();
            assert!(requests().len() == 4 && start.elapsed() >= Duration::from_secs(least));
        }
    });
}

#[test]
fn a_download_resumes_for_as_long_as_it_gains() {
    with_server(&[], |_| {
        let size = fs::metadata(weights_of("patchy").unwrap()).unwrap().len() as usize;
        assert_eq!(starts(), (0..size).step_by(size / 8).collect::<Vec<_>>());
        weights_of("rangeless").unwrap();
        assert_eq!(starts(), [0, size / 8]);
    });
}

#[test]
fn a_later_call_resumes_and_starts_over_if_what_it_resumed_was_wrong() {
    with_server(&[], |home| {
        ALLOWANCE.store(100, Ordering::SeqCst);
        assert!(weights_of("good").unwrap_err().to_string().contains("the download broke off"));
        let cache = home.join("hf/hub/models--good--gpt2");
        assert!(count(&cache.join("blobs")) == 0 && !cache.join("snapshots").exists());
        let part = fs::read_dir(cache.join("incomplete")).unwrap().next().unwrap().unwrap();
        let other = home.join("hf/hub/models--other--gpt2/incomplete");
        fs::create_dir_all(&other).and_then(|()| fs::write(other.join(part.file_name()), "wrong")).unwrap();

        ALLOWANCE.store(usize::MAX, Ordering::SeqCst);
        requests();
        ["good", "other"].into_iter().for_each(|owner| drop(weights_of(owner).unwrap()));
        assert_eq!((starts(), count(&cache.join("incomplete")), count(&other)), (vec![100, 5, 0], 0, 0));
    });
}

#[test]
fn downloads_that_race_fetch_a_file_once() {
    with_server(&[], |_| {
        std::thread::scope(|scope| (0..4).for_each(|_| drop(scope.spawn(|| weights_of("good").unwrap()))));
        assert_eq!(starts(), [0]);
    });
}

#[test]
fn a_file_of_the_wrong_hash_or_size_is_an_error_and_is_not_cached() {
    with_server(&[], |home| {
        let cases = [
            ("tampered", "config.json", "its hash is"),
            ("tampered", WEIGHTS, "its hash is"),
            ("long", "config.json", "its size is not"),
            ("short", WEIGHTS, "broke off: it has"),
        ];
        for (owner, file, cause) in cases {
            let message = Repo::new(&format!("{owner}/gpt2")).download_file(file).unwrap_err().to_string();
            assert!(message.contains(file) && message.contains(cause), "{message}");
            assert_eq!(count(&home.join(format!("hf/hub/models--{owner}--gpt2/blobs"))), 0);
        }
    });
}

#[test]
fn a_failure_names_the_address_and_the_cause() {
    with_server(&[], |_| {
        let cases = [
            ("good/absent", "no such model"),
            ("gated/gpt2", "needs HF_TOKEN"),
            ("failing/gpt2", "answered 500"),
            ("limited/gpt2", "answered 429"),
            ("bare/gpt2", "no safetensors weights"),
            ("odd/gpt2", "no commit and file hash"),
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
        assert!(
            Repo::new("good/gpt2").download_file("../config.json").unwrap_err().to_string().contains("is named in")
        );
    });
}
