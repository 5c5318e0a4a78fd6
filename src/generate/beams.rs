//! Beam search. The device ranks each beam's continuations, and the host keeps the sequences.

use super::decoder::{Decoder, start};
use crate::prelude::*;

#[derive(Clone, Default)]
struct Beam {
    tokens: Vec<u32>,
    log_probability: f64,
    /// The row of the batch that holds all but its last token.
    parent: usize,
}

/// The search for one prompt.
struct Search {
    /// The best first. Each is a row of the batch, and there are none once the search is over.
    running: Vec<Beam>,
    /// With their scores, the best first.
    finished: Vec<(f64, Vec<u32>)>,
}

/// The best continuations of each row of the batch.
struct Ranking {
    per_row: usize,
    tokens: Vec<i64>,
    log_probabilities: Vec<f32>,
}

pub(super) fn search(mut decoder: Decoder, mut ids: Tensor, options: &GenerateOptions) -> Result<Vec<Vec<u32>>> {
    let mut searches: Vec<Search> =
        (0..ids.size(0)).map(|_| Search { running: vec![Beam::default()], finished: Vec::new() }).collect();
    for length in 1..=decoder.limit {
        if ids.numel() == 0 {
            break;
        }
        let ranking = Ranking::new(&mut decoder, &ids, options)?;
        let mut first_row = 0;
        for search in &mut searches {
            let rows = search.running.len();
            search.extend(&ranking, first_row, length == decoder.limit, options);
            first_row += rows;
        }
        let beams = || searches.iter().flat_map(|search| &search.running);
        let newest = beams().map(|beam| i64::from(beam.tokens[length - 1])).collect();
        ids = Tensor::from_data(newest, [beams().count(), 1]).to(decoder.device);
        decoder.select(beams().map(|beam| beam.parent as i64).collect());
    }
    let best = |search: Search| search.finished.into_iter().next().map(|(_, tokens)| tokens).unwrap_or_default();
    Ok(searches.into_iter().map(best).collect())
}

impl Ranking {
    fn new(decoder: &mut Decoder, ids: &Tensor, options: &GenerateOptions) -> Result<Ranking> {
        let scores = decoder.scores(ids, |logits| logits.log_softmax(1));
        // Enough to fill the beams from one row, even if every stop token is among them.
        let per_row = options.beams.saturating_add(options.stop_tokens.len()).min(scores.size(1));
        let (log_probabilities, tokens) = scores.topk(per_row, 1);
        drop(scores);
        start(&[&log_probabilities, &tokens])?;
        Ok(Ranking { per_row, tokens: tokens.try_to_data()?, log_probabilities: log_probabilities.try_to_data()? })
    }
}

impl Search {
    fn extend(&mut self, ranking: &Ranking, first_row: usize, is_last: bool, options: &GenerateOptions) {
        let beams = std::mem::take(&mut self.running);
        let total = |at: usize| {
            beams[at / ranking.per_row - first_row].log_probability + f64::from(ranking.log_probabilities[at])
        };
        let mut candidates: Vec<usize> =
            (first_row * ranking.per_row..(first_row + beams.len()) * ranking.per_row).collect();
        candidates.sort_by(|&a, &b| total(b).total_cmp(&total(a)));

        let score = |beam: &Beam| beam.log_probability / (beam.tokens.len() as f64).powf(options.length_penalty);
        for (rank, at) in candidates.into_iter().enumerate() {
            let (parent, token) = (at / ranking.per_row, ranking.tokens[at] as u32);
            let tokens = [&beams[parent - first_row].tokens[..], &[token]].concat();
            let beam = Beam { tokens, log_probability: total(at), parent };
            if !is_last && !options.stop_tokens.contains(&token) {
                self.running.push(beam);
            } else if rank < options.beams {
                self.finished.push((score(&beam), beam.tokens));
            }
            if self.running.len() == options.beams {
                break;
            }
        }
        self.finished.sort_by(|a, b| b.0.total_cmp(&a.0));
        self.finished.truncate(options.beams);
        if let (Some((worst, _)), Some(best)) = (self.finished.get(options.beams - 1), self.running.first())
            && score(best) <= *worst
        {
            self.running.clear();
        }
    }
}
