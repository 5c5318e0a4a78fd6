//! Serves a published language model with OpenAI's HTTP interface. `docs/serving.md` lists the fields that it takes.

mod answer;
mod failure;
mod http;
mod request;
#[path = "../pretrained/served.rs"]
mod served;

use anyhow::{Context, Result, ensure};
use clap::Parser;
use oxyfuse::serve::EngineOptions;
use std::{
    net::{IpAddr, TcpListener},
    path::Path,
    sync::Arc,
};

const KEY_VARIABLE: &str = "OXYFUSE_API_KEY";
/// Connections beyond those of a full batch and queue, on which further requests are told so.
const SPARE_CONNECTIONS: usize = 256;

/// Answers /v1/models, /v1/completions and /v1/chat/completions.
#[derive(Parser)]
struct Args {
    #[command(flatten)]
    served: served::Served,
    /// With 0, any that is free
    #[arg(long, default_value_t = 8000)]
    port: u16,
    /// The address to listen on. One that other machines can reach needs a key
    #[arg(long, default_value = "127.0.0.1")]
    host: IpAddr,
    /// What clients must give as their bearer token [default: OXYFUSE_API_KEY, which other users cannot see]
    #[arg(long)]
    api_key: Option<String>,
    /// The most requests that run at once
    #[arg(long, default_value_t = 64)]
    batch: u16,
    /// The most that wait. Others get a 429
    #[arg(long, default_value_t = 256)]
    queue: u16,
    /// The largest request. Others get a 413
    #[arg(long, default_value_t = 1 << 20)]
    max_request_bytes: usize,
}

fn main() -> Result<()> {
    let args = Args::parse();
    let key = args.api_key.or_else(|| std::env::var(KEY_VARIABLE).ok()).filter(|key| !key.is_empty());
    ensure!(
        args.host.is_loopback() || key.is_some(),
        "other machines may reach {}, so it needs a key. Set {KEY_VARIABLE}, or give --api-key",
        args.host
    );
    let listener = TcpListener::bind((args.host, args.port))
        .with_context(|| format!("cannot listen on port {} of {}", args.port, args.host))?;

    let (batch, queue) = (usize::from(args.batch), usize::from(args.queue));
    let (engine, tokenizer) = args.served.open(EngineOptions::new().batch(batch).queue(queue))?;
    // Clients have no business with the folders of this machine.
    let path = Path::new(&args.served.model);
    let name = path.file_name().filter(|_| path.exists()).unwrap_or(path.as_os_str()).to_string_lossy().into_owned();
    println!("serving {name} at http://{}/v1", listener.local_addr()?);

    let model = request::Model { engine, tokenizer, name };
    let server = Arc::new(http::Server { model, key, most_bytes: args.max_request_bytes });
    let connections = batch + queue + SPARE_CONNECTIONS;
    let runtime =
        tokio::runtime::Builder::new_current_thread().enable_all().max_blocking_threads(connections).build()?;
    Ok(runtime.block_on(server.listen(listener, connections))?)
}
