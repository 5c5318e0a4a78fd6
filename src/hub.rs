//! Downloading models by name from the Hugging Face Hub, into the cache that its Python clients use.
//!
//! | Variable | Effect |
//! |---|---|
//! | `HF_ENDPOINT` | The server, in place of the Hub |
//! | `HF_TOKEN` | An access token, for private and gated models |
//! | `HF_HUB_CACHE` | The cache; `hub` under `HF_HOME` by default |
//! | `HF_HOME` | By default `huggingface` under `XDG_CACHE_HOME`, or under `~/.cache` |

use crate::{
    Error, Result,
    io::Config,
    models::{CONFIG_FILE, GENERATION_FILE, WEIGHTS_FILES, is_index, named_weights, shard_names},
    nn::{ADAPTER_CONFIG_FILE, ADAPTER_FILES},
};
use std::{
    env, fmt, fs, io,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};
use ureq::{
    Agent, Body,
    config::RedirectAuthHeaders,
    http::{Method, Request, Response},
    tls::{RootCerts, TlsConfig},
};

const ENDPOINT: &str = "https://huggingface.co";
const TIMEOUT: Duration = Duration::from_secs(60);
const REDIRECTS: u32 = 10;

/// A model's repository on the Hub. A file is downloaded once; if the server is out of reach, the cached one serves.
///
/// ```no_run
/// use oxyfuse::{hub::Repo, models::Gpt2};
///
/// let repo = Repo::new("distilbert/distilgpt2");
/// let model = Gpt2::from_pretrained(repo.download()?)?;
/// let tokenizer = repo.download_file("tokenizer.json")?;
/// # Ok::<(), oxyfuse::Error>(())
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Repo {
    name: String,
    revision: String,
}

impl Repo {
    /// The `main` branch of `owner/name`.
    pub fn new(name: &str) -> Repo {
        Repo { name: name.to_owned(), revision: "main".to_owned() }
    }

    /// A branch, a tag or a commit's full hash. Cached files of a commit need no network.
    pub fn revision(self, revision: &str) -> Repo {
        Repo { revision: revision.to_owned(), ..self }
    }

    /// Gets the files that `from_pretrained` reads, all of one commit, and gives their folder.
    pub fn download(&self) -> Result<PathBuf> {
        let client = Client::new(self)?;
        let commit = client.require(&self.revision, CONFIG_FILE)?;
        let folder = client.snapshot(&commit);
        let config = Config::read(&folder.join(CONFIG_FILE))?;
        let names = named_weights(&config)?.map_or(WEIGHTS_FILES.to_vec(), |name| vec![name]);
        let was_cached = names.iter().any(|name| folder.join(name).exists());
        // Another client's cache may lack these, and must serve while the server is out of reach.
        let optional = |file| match client.first_of(&commit, &[file]) {
            Err(_) if was_cached => Ok(None),
            found => found,
        };
        optional(GENERATION_FILE)?;
        if optional(ADAPTER_CONFIG_FILE)?.is_some() {
            client.first_of(&commit, &ADAPTER_FILES)?;
        }
        let absent = || failure(&client.url(&commit, names[0]), "the model has no safetensors weights, nor PyTorch's");
        let weights = client.first_of(&commit, &names)?.ok_or_else(absent)?;
        if is_index(weights) {
            for shard in shard_names(&folder.join(weights))? {
                client.require(&commit, &shard)?;
            }
        }
        Ok(folder)
    }

    /// Gets one file, such as `tokenizer.json`, and gives its path.
    pub fn download_file(&self, file: &str) -> Result<PathBuf> {
        let client = Client::new(self)?;
        Ok(client.snapshot(&client.require(&self.revision, file)?).join(file))
    }
}

struct Client {
    agent: Agent,
    endpoint: String,
    token: Option<String>,
    name: String,
    /// The repository's part of the cache.
    folder: PathBuf,
}

/// What the server says that a file is.
struct Version {
    commit: String,
    hash: String,
}

impl Client {
    fn new(repo: &Repo) -> Result<Client> {
        let text = |name| env::var(name).ok().map(|value| value.trim().to_owned()).filter(|value| !value.is_empty());
        let path = |name| env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
        let endpoint = text("HF_ENDPOINT").as_deref().unwrap_or(ENDPOINT).trim_end_matches('/').to_owned();
        let refuse = |reason| failure(&format!("{endpoint}/{}", repo.name), reason);
        if !is_plain_path(&repo.name) || repo.name.matches('/').count() > 1 {
            return Err(refuse("a model's name is `owner/name`, in letters, digits, `-`, `_` and `.`"));
        }
        let caches = || path("XDG_CACHE_HOME").or_else(|| Some(env::home_dir()?.join(".cache")));
        let home = || path("HF_HOME").or_else(|| Some(caches()?.join("huggingface")));
        let cache = path("HF_HUB_CACHE").or_else(|| Some(home()?.join("hub")));
        let cache = cache.ok_or_else(|| refuse("there is no home folder for the cache. Set HF_HOME"))?;

        #[allow(deprecated, reason = "ring lacks post-quantum key exchange, but builds in a fraction of aws-lc's time")]
        let tls = TlsConfig::builder()
            .root_certs(RootCerts::PlatformVerifier)
            .unversioned_rustls_crypto_provider(Arc::new(rustls::crypto::ring::default_provider()));
        let config = Agent::config_builder()
            .tls_config(tls.build())
            .user_agent(concat!("oxyfuse/", env!("CARGO_PKG_VERSION")))
            .http_status_as_error(false)
            // Large files come from another host, which must not see the token.
            .redirect_auth_headers(RedirectAuthHeaders::SameHost)
            .timeout_connect(Some(TIMEOUT))
            .timeout_per_read(Some(TIMEOUT));
        let folder = cache.join(format!("models--{}", repo.name.replace('/', "--")));
        Ok(Client { agent: config.build().into(), endpoint, token: text("HF_TOKEN"), name: repo.name.clone(), folder })
    }

    fn url(&self, revision: &str, file: &str) -> String {
        format!("{}/{}/resolve/{}/{file}", self.endpoint, self.name, revision.replace('/', "%2F"))
    }

    fn snapshot(&self, commit: &str) -> PathBuf {
        self.folder.join("snapshots").join(commit)
    }

    fn require(&self, revision: &str, file: &str) -> Result<String> {
        let absent = || failure(&self.url(revision, file), "there is no such model, revision or file (404)");
        self.fetch(revision, file)?.ok_or_else(absent)
    }

    /// Gets the first of these files that the commit has. The cache remembers those that it lacks, as Python's does.
    fn first_of<'a>(&self, commit: &str, files: &[&'a str]) -> Result<Option<&'a str>> {
        if let Some(cached) = files.iter().find(|file| self.snapshot(commit).join(file).exists()) {
            return Ok(Some(cached));
        }
        for file in files {
            let mark = self.folder.join(".no_exist").join(commit).join(file);
            if !mark.exists() {
                if self.fetch(commit, file)?.is_some() {
                    return Ok(Some(file));
                }
                // Without the mark, the next download only asks again.
                _ = write_whole(&mark, &mut io::empty());
            }
        }
        Ok(None)
    }

    /// Puts the file in its commit's snapshot, and gives the commit; or nothing if the server has no such file.
    fn fetch(&self, revision: &str, file: &str) -> Result<Option<String>> {
        let url = self.url(revision, file);
        if !is_plain_path(revision) || !is_plain_path(file) {
            return Err(failure(&url, "a revision or file is named in letters, digits, `-`, `_`, `.` and `/`"));
        }
        let has = |commit: &str| is_hash(commit) && self.snapshot(commit).join(file).exists();
        if has(revision) {
            return Ok(Some(revision.to_owned()));
        }
        let reference = self.folder.join("refs").join(revision);
        let (known, head) = (fs::read_to_string(&reference).ok(), self.head(&url));
        let is_down = head.as_ref().map_or(true, |head| head.status().is_server_error());
        if is_down && known.as_deref().is_some_and(has) {
            return Ok(known);
        }
        let head = head.map_err(|error| failure(&url, error))?;
        let Some(Version { commit, hash }) = Version::of(&head).map_err(|reason| failure(&url, reason))? else {
            return Ok(None);
        };
        if !has(&commit) {
            let (blob, place) = (self.folder.join("blobs").join(&hash), self.snapshot(&commit).join(file));
            if !blob.exists() {
                self.get(&self.url(&commit, file), &blob)?;
            }
            let relative = format!("{}blobs/{hash}", "../".repeat(2 + file.matches('/').count()));
            link(&blob, &relative, &place).map_err(|error| Error::file(&place, error))?;
        }
        if revision != commit && known.as_ref() != Some(&commit) {
            write_whole(&reference, &mut commit.as_bytes()).map_err(|error| Error::file(&reference, error))?;
        }
        Ok(Some(commit))
    }

    fn send(&self, method: Method, url: &str, redirects: u32) -> Result<Response<Body>, ureq::Error> {
        let authorize = |request: ureq::http::request::Builder, token| request.header("Authorization", token);
        let bearer = self.token.iter().map(|token| format!("Bearer {token}"));
        let request = bearer.fold(Request::builder().method(method).uri(url), authorize).body(())?;
        self.agent.run(self.agent.configure_request(request).max_redirects(redirects).build())
    }

    /// The answer that has the file's version. Only a renamed model's redirect is followed: where a large file's leads,
    /// the version is unknown.
    fn head(&self, url: &str) -> Result<Response<Body>, ureq::Error> {
        let mut url = url.to_owned();
        for _ in 0..REDIRECTS {
            let response = self.send(Method::HEAD, &url, 0)?;
            match header(&response, "location").filter(|location| location.starts_with('/')) {
                Some(location) if header(&response, "x-linked-etag").is_none() => {
                    url = url.splitn(4, '/').take(3).collect::<Vec<_>>().join("/") + location;
                }
                _ => return Ok(response),
            }
        }
        Err(ureq::Error::TooManyRedirects)
    }

    fn get(&self, url: &str, blob: &Path) -> Result<()> {
        let response = self.send(Method::GET, url, REDIRECTS).map_err(|error| failure(url, error))?;
        if response.status() != 200 {
            return Err(failure(url, format_args!("the server answered {}", response.status())));
        }
        write_whole(blob, &mut response.into_body().into_reader())
            .map_err(|error| failure(url, format_args!("copying it to {} failed: {error}", blob.display())))
    }
}

impl Version {
    fn of(head: &Response<Body>) -> Result<Option<Version>, String> {
        match head.status().as_u16() {
            200..=399 => {}
            404 => return Ok(None),
            status @ (401 | 403) => {
                return Err(format!(
                    "access is denied ({status}). Check the name; a private or gated model needs HF_TOKEN"
                ));
            }
            _ => return Err(format!("the server answered {}", head.status())),
        }
        let tag = header(head, "x-linked-etag").or(header(head, "etag"));
        let hash = tag.map(|tag| tag.trim_start_matches("W/").trim_matches('"'));
        match [header(head, "x-repo-commit"), hash].map(|text| text.filter(|text| is_hash(text)).map(str::to_owned)) {
            [Some(commit), Some(hash)] => Ok(Some(Version { commit, hash })),
            _ => Err("the answer names no commit and file hash. Is HF_ENDPOINT a model hub?".to_owned()),
        }
    }
}

fn failure(url: &str, reason: impl fmt::Display) -> Error {
    Error::Download { url: url.to_owned(), reason: reason.to_string() }
}

fn header<'a>(response: &'a Response<Body>, name: &str) -> Option<&'a str> {
    response.headers().get(name)?.to_str().ok()
}

fn is_hash(text: &str) -> bool {
    matches!(text.len(), 40 | 64) && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}

/// It needs no escaping in a URL, and stays within the folder that it is joined to.
fn is_plain_path(path: &str) -> bool {
    let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte);
    path.split('/').all(|part| !matches!(part, "" | "." | "..") && part.bytes().all(is_plain))
}

fn create_parent(path: &Path) -> io::Result<()> {
    fs::create_dir_all(path.parent().expect("the path is in the cache"))
}

/// A broken download, or one in another process, never shows as part of a file.
fn write_whole(path: &Path, contents: &mut dyn io::Read) -> io::Result<()> {
    create_parent(path)?;
    let mut draft = crate::io::draft(path)?;
    io::copy(contents, &mut draft)?;
    draft.as_file().sync_all()?;
    draft.persist(path).map(drop).map_err(|failure| failure.error)
}

fn link(blob: &Path, relative: &str, place: &Path) -> io::Result<()> {
    create_parent(place)?;
    #[cfg(unix)]
    let (linked, _) = (std::os::unix::fs::symlink(relative, place), blob);
    // Windows keeps symbolic links for administrators.
    #[cfg(not(unix))]
    let (linked, _) = (fs::hard_link(blob, place), relative);
    linked.or_else(|error| if place.exists() { Ok(()) } else { Err(error) })
}
