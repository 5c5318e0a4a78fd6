//! Connections, routes, and the checks that come before a request is parsed.

use crate::{
    answer::{Answer, now},
    failure::Failure,
    request::{Api, Job, Model},
};
use http_body_util::{BodyExt, Channel, Either, Full};
use hyper::{
    HeaderMap, Method, Request, StatusCode,
    body::{Bytes, Incoming},
    header::{AUTHORIZATION, CONTENT_TYPE, HOST, HeaderName, HeaderValue},
    http::uri::Authority,
    server::conn::http1,
    service::service_fn,
};
use hyper_util::rt::{TokioIo, TokioTimer};
use serde_json::{Value, json};
use std::{convert::Infallible, io, net::IpAddr, sync::Arc, time::Duration};
use tokio::{
    net::TcpListener,
    runtime::Handle,
    sync::{Semaphore, oneshot},
    time::{sleep, timeout},
};

/// How long a client may take over its headers, its body, or one event of a stream.
const PATIENCE: Duration = Duration::from_secs(30);
const MOST_HEADER_BYTES: usize = 64 << 10;
const BUFFERED_EVENTS: usize = 64;

type Response = hyper::Response<Either<Full<Bytes>, Channel<Bytes>>>;

pub struct Server {
    pub model: Model,
    pub key: Option<String>,
    pub most_bytes: usize,
}

impl Server {
    pub async fn listen(self: Arc<Server>, listener: std::net::TcpListener, connections: usize) -> io::Result<()> {
        listener.set_nonblocking(true)?;
        let (listener, places) = (TcpListener::from_std(listener)?, Arc::new(Semaphore::new(connections)));
        while let Ok(place) = places.clone().acquire_owned().await {
            let accepted = listener.accept().await.and_then(|(stream, _)| stream.set_nodelay(true).map(|()| stream));
            let Ok(stream) = accepted.inspect_err(|error| eprintln!("cannot accept a connection: {error}")) else {
                // The process may be out of file descriptors for a while.
                sleep(Duration::from_millis(100)).await;
                continue;
            };
            let server = self.clone();
            tokio::spawn(async move {
                let service = service_fn(|request| async {
                    Ok::<_, Infallible>(server.clone().route(request).await.unwrap_or_else(refused))
                });
                let mut http = http1::Builder::new();
                http.timer(TokioTimer::new()).header_read_timeout(PATIENCE).max_buf_size(MOST_HEADER_BYTES);
                // A connection fails when its client leaves or does not speak HTTP, and hyper has answered the latter.
                _ = http.serve_connection(TokioIo::new(stream), service).await;
                drop(place);
            });
        }
        Ok(())
    }

    async fn route(self: Arc<Server>, request: Request<Incoming>) -> Result<Response, Failure> {
        let (head, body) = request.into_parts();
        // A client that is still sending would get a reset connection in place of a refusal.
        let body = timeout(PATIENCE, self.read(body)).await;
        self.admit(&head.headers)?;
        let body = body.map_err(|_| Failure::new(StatusCode::REQUEST_TIMEOUT, "the body did not arrive in time"))??;

        let listed = json!({ "id": self.model.name, "object": "model", "created": now(), "owned_by": "oxyfuse" });
        let (path, is_get) = (head.uri.path(), head.method == Method::GET);
        let api = match path {
            "/v1/models" if is_get => return Ok(whole(&json!({ "object": "list", "data": [listed] }))),
            _ if is_get
                && path.strip_prefix("/v1/models/").is_some_and(|id| id.replace("%2F", "/") == self.model.name) =>
            {
                return Ok(whole(&listed));
            }
            "/v1/completions" => Api::Text,
            "/v1/chat/completions" => Api::Chat,
            _ => return Err(Failure::new(StatusCode::NOT_FOUND, format!("there is no {} {path}", head.method))),
        };
        if head.method != Method::POST {
            return Err(Failure::new(StatusCode::METHOD_NOT_ALLOWED, format!("{path} takes a POST")));
        }
        // A web page can post other types here without asking.
        if !header(&head.headers, CONTENT_TYPE).to_ascii_lowercase().starts_with("application/json") {
            return Err(Failure::new(StatusCode::UNSUPPORTED_MEDIA_TYPE, "the Content-Type must be application/json"));
        }
        // If the client leaves, hyper drops this future, and the worker sees its channel close.
        let (sender, response) = oneshot::channel();
        tokio::task::spawn_blocking(move || self.work(api, body, sender));
        response.await.map_err(|_| Failure::new(StatusCode::INTERNAL_SERVER_ERROR, "the request's worker panicked"))
    }

    async fn read(&self, mut body: Incoming) -> Result<Vec<u8>, Failure> {
        let (mut kept, mut length) = (Vec::new(), 0);
        while let Some(frame) = body.frame().await {
            let data = frame.map_err(Failure::bad_request)?.into_data().unwrap_or_default();
            length += data.len();
            if length <= self.most_bytes {
                kept.extend_from_slice(&data);
            }
        }
        let excess = || format!("the request has {length} bytes, and at most {} are taken", self.most_bytes);
        if length > self.most_bytes { Err(Failure::new(StatusCode::PAYLOAD_TOO_LARGE, excess())) } else { Ok(kept) }
    }

    fn admit(&self, headers: &HeaderMap) -> Result<(), Failure> {
        let Some(key) = &self.key else {
            // A web page can point its own name at this machine, but its requests then carry that name.
            let host = header(headers, HOST).parse::<Authority>();
            let is_local = host.as_ref().map(Authority::host).is_ok_and(|host| {
                host == "localhost" || host.trim_matches(['[', ']']).parse::<IpAddr>().is_ok_and(|ip| ip.is_loopback())
            });
            let refusal =
                || Failure::new(StatusCode::FORBIDDEN, "without a key, the Host must be localhost or its address");
            return is_local.then_some(()).ok_or_else(refusal);
        };
        let given = header(headers, AUTHORIZATION).strip_prefix("Bearer ").unwrap_or_default();
        // Every byte is compared, so the time does not tell how many were right.
        let difference = given.bytes().zip(key.bytes()).fold(0, |all, (a, b)| std::hint::black_box(all | (a ^ b)));
        let refusal =
            || Failure::new(StatusCode::UNAUTHORIZED, "the key is missing or wrong. Send `Authorization: Bearer KEY`");
        (difference == 0 && given.len() == key.len()).then_some(()).ok_or_else(refusal)
    }

    /// On a thread that may block. Whatever ends it early drops the job, which cancels its requests.
    fn work(&self, api: Api, body: Vec<u8>, response: oneshot::Sender<Response>) {
        let job = match Job::submit(&self.model, api, &{ body }) {
            Ok(job) => job,
            Err(failure) => return drop(response.send(refused(failure))),
        };
        let answer = Answer::new(&self.model, &job);
        if !job.streams {
            if let Some(outcome) = answer.whole(job, || response.is_closed()).transpose() {
                _ = response.send(outcome.map_or_else(refused, |json| whole(&json)));
            }
            return;
        }
        let (mut events, body) = Channel::new(BUFFERED_EVENTS);
        _ = response.send(typed("text/event-stream", Either::Right(body)));
        answer.stream(job, |data| {
            let sending = async { timeout(PATIENCE, events.send_data(format!("data: {data}\n\n").into())).await };
            matches!(Handle::current().block_on(sending), Ok(Ok(())))
        });
    }
}

fn header(headers: &HeaderMap, name: HeaderName) -> &str {
    headers.get(name).and_then(|value| value.to_str().ok()).unwrap_or_default()
}

fn typed(kind: &'static str, body: Either<Full<Bytes>, Channel<Bytes>>) -> Response {
    let mut response = Response::new(body);
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(kind));
    response
}

fn whole(json: &Value) -> Response {
    typed("application/json", Either::Left(json.to_string().into()))
}

fn refused(failure: Failure) -> Response {
    let mut response = whole(&failure.json());
    *response.status_mut() = failure.status;
    response
}
