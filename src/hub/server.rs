//! Requests to the Hub, and which failures are worth another try.

use super::{
    settings,
    version::{Version, is_hash},
};
use backon::{BlockingRetryable, ExponentialBuilder};
use std::{
    fs::File,
    io::{self, Read, Seek, SeekFrom, Write},
    sync::Arc,
    thread,
    time::Duration,
};
use ureq::{
    Agent, Body,
    http::{Method, Request, Response},
    tls::{RootCerts, TlsConfig},
};

const TIMEOUT: Duration = Duration::from_secs(60);
const REDIRECTS: u32 = 10;
const BACKOFF: ExponentialBuilder =
    ExponentialBuilder::new().with_min_delay(Duration::from_millis(250)).with_max_times(5);
/// The Hub counts requests in windows of five minutes.
const LONGEST_WAIT: Duration = Duration::from_secs(300);

pub(super) struct Failure {
    pub reason: String,
    /// The least wait before another try, if one could help.
    wait: Option<Duration>,
}

impl Failure {
    pub fn lasting(reason: impl ToString) -> Failure {
        Failure { reason: reason.to_string(), wait: None }
    }

    fn passing(reason: impl ToString) -> Failure {
        Failure { reason: reason.to_string(), wait: Some(Duration::ZERO) }
    }

    fn of(response: &Response<Body>) -> Failure {
        let status = response.status();
        let reason = format!("the server answered {status}");
        match status.as_u16() {
            code @ (401 | 403) => Failure::lasting(format_args!(
                "access is denied ({code}). Check the name; a private or gated model needs HF_TOKEN or `hf auth login`"
            )),
            404 => Failure::lasting("there is no such model, revision or file (404)"),
            408 | 429 | 500 | 502..=504 => {
                // The Hub's own header reads `"resolvers";r=0;t=55`: the requests and the seconds that are left.
                let window = || Some(header(response, "ratelimit")?.split_once(";r=0;t=")?.1);
                let seconds = header(response, "retry-after").or_else(window).and_then(|text| text.parse().ok());
                let wait = Duration::from_secs(seconds.unwrap_or(0));
                Failure { reason, wait: (wait <= LONGEST_WAIT).then_some(wait) }
            }
            _ => Failure::lasting(reason),
        }
    }
}

/// Of the disk, and not of the network.
impl From<io::Error> for Failure {
    fn from(error: io::Error) -> Failure {
        Failure::lasting(format_args!("it cannot be written to the cache: {error}"))
    }
}

pub(super) fn retrying<T>(attempt: impl FnMut() -> Result<T, Failure>) -> Result<T, Failure> {
    let wait_as_asked = |failure: &Failure, _| {
        if let Some(wait) = failure.wait.filter(|wait| !wait.is_zero()) {
            eprintln!("oxyfuse: {}, and asks for a wait of {wait:?}", failure.reason);
            thread::sleep(wait);
        }
    };
    attempt.retry(BACKOFF).when(|failure| failure.wait.is_some()).notify(wait_as_asked).call()
}

pub(super) struct Server {
    agent: Agent,
    pub endpoint: String,
    token: Option<String>,
    is_offline: bool,
}

impl Server {
    pub fn new() -> Server {
        #[allow(deprecated, reason = "ring lacks post-quantum key exchange, but builds in a fraction of aws-lc's time")]
        let tls = TlsConfig::builder()
            .root_certs(RootCerts::PlatformVerifier)
            .unversioned_rustls_crypto_provider(Arc::new(rustls::crypto::ring::default_provider()));
        let config = Agent::config_builder()
            .tls_config(tls.build())
            .user_agent(concat!("oxyfuse/", env!("CARGO_PKG_VERSION")))
            .http_status_as_error(false)
            .max_redirects(0)
            .timeout_connect(Some(TIMEOUT))
            .timeout_per_read(Some(TIMEOUT));
        let (endpoint, token, is_offline) = (settings::endpoint(), settings::token(), settings::is_offline());
        Server { agent: config.build().into(), endpoint, token, is_offline }
    }

    /// The file's version, or nothing if the model has no such revision or file.
    pub fn version(&self, url: &str) -> Result<Option<Version>, Failure> {
        let head = self.send(&Method::HEAD, url, 0)?;
        match head.status().as_u16() {
            200..=399 => {}
            404 if header(&head, "x-error-code") != Some("RepoNotFound") => return Ok(None),
            _ => return Err(Failure::of(&head)),
        }
        let tag = header(&head, "x-linked-etag").or(header(&head, "etag"));
        let hash = tag.map(|tag| tag.trim_start_matches("W/").trim_matches('"'));
        let own_size = header(&head, "content-length").filter(|_| head.status().is_success());
        let size = header(&head, "x-linked-size").or(own_size).and_then(|size| size.parse().ok());
        match [header(&head, "x-repo-commit"), hash].map(|text| text.filter(|text| is_hash(text)).map(str::to_owned)) {
            [Some(commit), Some(hash)] => Ok(Some(Version { commit, hash, size })),
            _ => Err(Failure::lasting("the answer names no commit and file hash. Is HF_ENDPOINT a model hub?")),
        }
    }

    /// Downloads what `file` still lacks. A try that gets further than any before it does not count as a failed one.
    pub fn complete(&self, url: &str, file: &File, size: Option<u64>) -> Result<(), Failure> {
        let mut furthest = file.metadata()?.len();
        loop {
            let is_whole = retrying(|| match self.append(url, file, size) {
                Err(failure) if failure.wait.is_some() && file.metadata()?.len() > furthest => Ok(false),
                outcome => outcome.map(|()| true),
            })?;
            if is_whole {
                return Ok(());
            }
            furthest = file.metadata()?.len();
        }
    }

    fn append(&self, url: &str, mut file: &File, size: Option<u64>) -> Result<(), Failure> {
        let mut len = file.metadata()?.len();
        if size.is_some_and(|size| len >= size) {
            return Ok(());
        }
        let response = self.send(&Method::GET, url, len)?;
        match response.status().as_u16() {
            // A server may ignore the range.
            200 => len = 0,
            206 => {}
            // There is nothing past what the file has.
            416 => return Ok(()),
            _ => return Err(Failure::of(&response)),
        }
        file.set_len(len)?;
        file.seek(SeekFrom::Start(len))?;
        // One byte too many shows that the size is wrong.
        let most = size.map_or(u64::MAX, |size| (size - len).saturating_add(1));
        let (mut body, mut chunk) = (response.into_body().into_reader().take(most), vec![0; 1 << 20]);
        let broken =
            |cause: &dyn ToString| Failure::passing(format_args!("the download broke off: {}", cause.to_string()));
        while let read @ 1.. = body.read(&mut chunk).map_err(|error| broken(&error))? {
            file.write_all(&chunk[..read])?;
            len += read as u64;
        }
        match size {
            Some(size) if len < size => Err(broken(&format_args!("it has {len} of {size} bytes"))),
            _ => Ok(()),
        }
    }

    /// Asks for the bytes from `start` on. Redirects are followed here, as ureq would send the token to another port.
    fn send(&self, method: &Method, url: &str, start: u64) -> Result<Response<Body>, Failure> {
        if self.is_offline {
            return Err(Failure::lasting("it is not in the cache, and HF_HUB_OFFLINE forbids a download"));
        }
        let mut url = url.to_owned();
        for _ in 0..REDIRECTS {
            let mut request = Request::builder().method(method).uri(&url).header("Accept-Encoding", "identity");
            if let Some(token) = self.token.as_ref().filter(|_| origin(&url) == origin(&self.endpoint)) {
                request = request.header("Authorization", format!("Bearer {token}"));
            }
            if start > 0 {
                request = request.header("Range", format!("bytes={start}-"));
            }
            let response =
                self.agent.run(request.body(()).map_err(Failure::lasting)?).map_err(|error| match error {
                    ureq::Error::BadUri(_) | ureq::Error::Tls(_) | ureq::Error::Rustls(_) => Failure::lasting(error),
                    _ => Failure::passing(error),
                })?;
            let location = header(&response, "location").filter(|_| response.status().is_redirection());
            let Some(next) = location.map(|location| resolve(&url, location)) else { return Ok(response) };
            // Where a large file's redirect leads, its version is unknown.
            let has = |name| header(&response, name).is_some();
            if method == Method::HEAD && (has("x-linked-etag") || has("x-repo-commit") && origin(&next) != origin(&url))
            {
                return Ok(response);
            }
            url = next;
        }
        Err(Failure::lasting(ureq::Error::TooManyRedirects))
    }
}

/// The scheme, host and port.
fn origin(url: &str) -> &str {
    url.match_indices('/').nth(2).map_or(url, |(end, _)| &url[..end])
}

/// Where a `Location` header leads.
fn resolve(url: &str, location: &str) -> String {
    let base = match location.as_bytes() {
        _ if location.starts_with("https://") || location.starts_with("http://") => "",
        [b'/', b'/', ..] => url.split('/').next().unwrap_or_default(),
        [b'/', ..] => origin(url),
        _ => url.trim_end_matches(|character| character != '/'),
    };
    format!("{base}{location}")
}

fn header<'a>(response: &'a Response<Body>, name: &str) -> Option<&'a str> {
    response.headers().get(name)?.to_str().ok()
}
