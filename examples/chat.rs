//! A conversation with a published language model, in the terminal.

#[path = "pretrained/served.rs"]
mod served;

use anyhow::Result;
use clap::Parser;
use oxyfuse::{
    chat::{Chat, message},
    prelude::*,
    serve::EngineOptions,
};
use std::{
    io::{IsTerminal, Write, stdin, stdout},
    time::Instant,
};

/// Answers each line of the input. /clear starts again, and /exit or Ctrl-D ends. Each token is the likeliest, unless a
/// temperature, --top-k, --top-p or --min-p is given.
#[derive(Parser)]
struct Args {
    #[command(flatten)]
    served: served::Served,
    /// The system message [default: the template's]
    #[arg(long)]
    system: Option<String>,
    /// The most tokens in a reply
    #[arg(long, default_value_t = 1024)]
    tokens: usize,
    #[arg(long)]
    temperature: Option<f64>,
    #[arg(long)]
    top_k: Option<usize>,
    #[arg(long)]
    top_p: Option<f64>,
    #[arg(long)]
    min_p: Option<f64>,
    #[arg(long, default_value_t = 1.0)]
    repetition_penalty: f64,
    #[arg(long)]
    seed: Option<u64>,
}

impl Args {
    fn options(&self) -> GenerateOptions {
        let options = GenerateOptions::new(self.tokens).repetition_penalty(self.repetition_penalty);
        let options = self.temperature.into_iter().fold(options, GenerateOptions::temperature);
        let options = self.top_k.into_iter().fold(options, GenerateOptions::top_k);
        let options = self.top_p.into_iter().fold(options, GenerateOptions::top_p);
        self.min_p.into_iter().fold(options, GenerateOptions::min_p)
    }
}

fn main() -> Result<()> {
    let args = Args::parse();
    let (engine, tokenizer) = args.served.open(EngineOptions::new().batch(1))?;
    tokenizer.template()?;
    args.seed.into_iter().for_each(manual_seed);
    let opening: Vec<_> = args.system.iter().map(|text| message("system", text)).collect();
    let mut chat = Chat::new(&engine, &tokenizer);
    chat.messages.clone_from(&opening);

    let (is_interactive, mut lines) = (stdin().is_terminal(), stdin().lines());
    loop {
        if is_interactive {
            eprint!("> ");
        }
        match lines.next().transpose()?.as_deref().map(str::trim) {
            None | Some("/exit") => return Ok(()),
            Some("") => {}
            Some("/clear") => chat.messages.clone_from(&opening),
            Some(text) => match answer(&mut chat, text, args.options()) {
                Err(error) if is_interactive => eprintln!("{error}. /clear starts again"),
                outcome => outcome?,
            },
        }
    }
}

fn answer(chat: &mut Chat, text: &str, options: GenerateOptions) -> Result<()> {
    let (start, mut first, mut count, mut out) = (Instant::now(), None, 0, stdout());
    let mut reply = chat.say(text, options)?;
    for piece in &mut reply {
        write!(out, "{}", piece?.text)?;
        out.flush()?;
        first.get_or_insert_with(Instant::now);
        count += 1;
    }
    writeln!(out)?;
    if let Some(first) = first {
        let (wait, rate) = ((first - start).as_secs_f64(), f64::from(count - 1) / first.elapsed().as_secs_f64());
        let cached = reply.cached_tokens();
        eprintln!("[{cached} tokens were cached; {count} new, the first in {wait:.2} s and then {rate:.1} a second]");
    }
    Ok(())
}
