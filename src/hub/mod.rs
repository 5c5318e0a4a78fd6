//! Downloading models by name from the Hugging Face Hub, into the cache that its Python clients use.
//!
//! | Variable | Effect |
//! |---|---|
//! | `HF_ENDPOINT` | The server, in place of the Hub |
//! | `HF_TOKEN` | An access token, for private and gated models. By default, the one that `hf auth login` saved |
//! | `HF_TOKEN_PATH` | The file with that token; `token` under `HF_HOME` by default |
//! | `HF_HUB_DISABLE_IMPLICIT_TOKEN` | With `1`, no token is sent |
//! | `HF_HUB_OFFLINE` | With `1`, only the cache is used |
//! | `HF_HUB_CACHE` | The cache; `hub` under `HF_HOME` by default |
//! | `HF_HOME` | By default `huggingface` under `XDG_CACHE_HOME`, or under `~/.cache` |

mod cache;
mod server;
mod settings;
mod version;

use crate::{
    Error, Result,
    io::Config,
    lora::{ADAPTER_CONFIG_FILE, ADAPTER_FILES},
    models::{
        CONFIG_FILE, GENERATION_FILE, MODULES_FILE, PREPROCESSOR_FILE, TOKENIZER_FILES, WEIGHTS_FILES, is_index,
        named_weights, sentence_files, shard_names,
    },
};
use cache::Cache;
use server::{Failure, Server, retrying};
use std::{cell::Cell, fmt, path::PathBuf};
use version::Version;

/// A model's repository on the Hub. A file is downloaded once; if the server fails or refuses, the cached one serves.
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
        let folder = client.cache.snapshot(&commit);
        let config = Config::read(&folder.join(CONFIG_FILE))?;
        let names = named_weights(&config)?.map_or(WEIGHTS_FILES.to_vec(), |name| vec![name]);
        let is_cached = names.iter().any(|name| client.cache.has(&commit, name));
        client.fetch_optional(&commit, GENERATION_FILE, is_cached)?;
        client.fetch_optional(&commit, PREPROCESSOR_FILE, is_cached)?;
        if client.fetch_optional(&commit, MODULES_FILE, is_cached)? {
            sentence_files(&folder)
                .iter()
                .try_for_each(|file| client.fetch_optional(&commit, file, is_cached).map(drop))?;
        }
        if client.fetch_optional(&commit, ADAPTER_CONFIG_FILE, is_cached)? {
            client.fetch_weights(&commit, &ADAPTER_FILES)?;
        }
        let weights = client.fetch_weights(&commit, &names)?;
        if is_index(weights) {
            shard_names(&folder.join(weights))?
                .iter()
                .try_for_each(|shard| client.require(&commit, shard).map(drop))?;
        }
        // Until now, the branch's last whole snapshot was the one to fall back on.
        client.cache.set_commit(&self.revision, &commit);
        Ok(folder)
    }

    /// Also gets those of the usual files of a tokenizer that the model has.
    pub fn download_with_tokenizer(&self) -> Result<PathBuf> {
        let (folder, client) = (self.download()?, Client::new(self)?);
        let commit = folder.file_name().unwrap_or_default().to_string_lossy();
        let is_cached = TOKENIZER_FILES.iter().any(|file| client.cache.has(&commit, file));
        TOKENIZER_FILES.iter().try_for_each(|file| client.fetch_optional(&commit, file, is_cached).map(drop))?;
        Ok(folder)
    }

    /// Gets one file, such as `tokenizer.json`, and gives its path.
    pub fn download_file(&self, file: &str) -> Result<PathBuf> {
        let client = Client::new(self)?;
        let commit = client.require(&self.revision, file)?;
        client.cache.set_commit(&self.revision, &commit);
        Ok(client.cache.snapshot(&commit).join(file))
    }
}

struct Client {
    name: String,
    server: Server,
    cache: Cache,
    /// It has failed or refused once, and another question could take as long.
    is_down: Cell<bool>,
}

impl Client {
    fn new(repo: &Repo) -> Result<Client> {
        let (name, server) = (repo.name.clone(), Server::new());
        let refuse = |reason| failure(&format!("{}/{name}", server.endpoint), reason);
        if !is_plain_path(&name) || name.matches('/').count() > 1 {
            return Err(refuse("a model's name is `owner/name`, in letters, digits, `-`, `_` and `.`"));
        }
        let root = settings::cache().ok_or_else(|| refuse("there is no home folder for the cache. Set HF_HOME"))?;
        Ok(Client { cache: Cache::new(&root, &name), name, server, is_down: Cell::new(false) })
    }

    fn url(&self, revision: &str, file: &str) -> String {
        format!("{}/{}/resolve/{}/{file}", self.server.endpoint, self.name, revision.replace('/', "%2F"))
    }

    fn require(&self, revision: &str, file: &str) -> Result<String> {
        let absent = || failure(&self.url(revision, file), "there is no such model, revision or file (404)");
        self.fetch(revision, file)?.ok_or_else(absent)
    }

    /// The first of these files that the cache has, or else the first that the commit has.
    fn fetch_weights<'a>(&self, commit: &str, names: &[&'a str]) -> Result<&'a str> {
        for name in names.iter().filter(|name| self.cache.has(commit, name)).chain(names) {
            if self.fetch(commit, name)?.is_some() {
                return Ok(name);
            }
        }
        Err(failure(&self.url(commit, names[0]), "the model has no safetensors weights, nor PyTorch's"))
    }

    /// Whether the commit has the file. A model that `is_cached` does without it if the server fails or refuses.
    fn fetch_optional(&self, commit: &str, file: &str, is_cached: bool) -> Result<bool> {
        let is_known = self.cache.has(commit, file) || self.cache.is_absent(commit, file);
        if !is_known && is_cached && !self.is_down.get() {
            self.is_down.set(self.server.version(&self.url(commit, file)).is_err());
        }
        if !is_known && !self.is_down.get() && self.fetch(commit, file)?.is_none() {
            self.cache.set_absent(commit, file);
        }
        Ok(self.cache.has(commit, file))
    }

    /// Puts the file in its commit's snapshot, and gives the commit; or nothing if the server has no such file.
    fn fetch(&self, revision: &str, file: &str) -> Result<Option<String>> {
        let url = self.url(revision, file);
        if !is_plain_path(revision) || !is_plain_path(file) {
            return Err(failure(&url, "a revision or file is named in letters, digits, `-`, `_`, `.` and `/`"));
        }
        if self.cache.has(revision, file) {
            return Ok(Some(revision.to_owned()));
        }
        let version = match self.cache.commit(revision).filter(|commit| self.cache.has(commit, file)) {
            Some(cached) => match self.server.version(&url) {
                Ok(version) => version,
                Err(_) => return Ok(Some(cached)),
            },
            None => retrying(|| self.server.version(&url)).map_err(|error| failure(&url, error.reason))?,
        };
        let Some(version) = version else { return Ok(None) };
        if !self.cache.has(&version.commit, file) {
            if !self.cache.blob(&version).exists() {
                let url = self.url(&version.commit, file);
                self.get(&url, &version).map_err(|error| failure(&url, error.reason))?;
            }
            let linked = self.cache.link(&version, file);
            linked.map_err(|error| Error::file(self.cache.snapshot(&version.commit).join(file), error))?;
        }
        Ok(Some(version.commit))
    }

    /// Makes the blob, but only of a whole file with the right hash.
    fn get(&self, url: &str, version: &Version) -> Result<(), Failure> {
        let (incomplete, blob) = (self.cache.incomplete(version)?, self.cache.blob(version));
        if blob.exists() {
            // Another process has made it meanwhile, and has usually taken this name away.
            let _ = incomplete.close();
            return Ok(());
        }
        let file = incomplete.as_file();
        let attempt = || -> Result<Option<String>, Failure> {
            self.server.complete(url, file, version.size)?;
            let mismatch = version.mismatch(file)?;
            if mismatch.is_some() {
                file.set_len(0)?;
            }
            Ok(mismatch)
        };
        // What the first try resumed may itself have been wrong.
        if attempt()?.is_some()
            && let Some(mismatch) = attempt()?
        {
            return Err(Failure::lasting(format_args!("the download is corrupt: {mismatch}")));
        }
        file.sync_all()?;
        Ok(incomplete.persist(blob).map(drop).map_err(|failure| failure.error)?)
    }
}

fn failure(url: &str, reason: impl fmt::Display) -> Error {
    Error::Download { url: url.to_owned(), reason: reason.to_string() }
}

/// It needs no escaping in a URL, and stays within the folder that it is joined to.
fn is_plain_path(path: &str) -> bool {
    let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte);
    path.split('/').all(|part| !matches!(part, "" | "." | "..") && part.bytes().all(is_plain))
}
