//! Beam search. The device ranks each beam's continuations, and the host keeps the sequences.

use super::{decoder::Decoder, options::refusal};
use crate::prelude::*;

/// What the host ranks in one step, at 20 bytes each.
const MOST_CANDIDATES: usize = 1 << 24;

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
    // Enough to fill the beams from one row, even if every stop token is among them.
    let (prompts, beams, per_row) = (ids.size(0), options.beams, options.beams + decoder.stop_tokens.len());
    if prompts.saturating_mul(beams).saturating_mul(per_row) > MOST_CANDIDATES {
        return Err(refusal(format!(
            "{prompts} prompts × {beams} beams × {per_row} beams and stop tokens is more than {MOST_CANDIDATES} candidates"
        )));
    }
    let mut searches: Vec<Search> =
        (0..prompts).map(|_| Search { running: vec![Beam::default()], finished: Vec::new() }).collect();
    for length in 1..=decoder.limits.iter().copied().max().unwrap_or(0) {
        if ids.numel() == 0 {
            break;
        }
        let ranking = Ranking::new(&mut decoder, &ids, per_row)?;
        let mut first_row = 0;
        for (sequence, search) in searches.iter_mut().enumerate() {
            let rows = search.running.len();
            // NaN ranks first.
            if (first_row..first_row + rows).any(|row| ranking.log_probabilities[row * ranking.per_row].is_nan()) {
                return Err(Error::InvalidLogits { sequence });
            }
            search.extend(&ranking, first_row, |token| decoder.ends(sequence, token, length), options);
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
    fn new(decoder: &mut Decoder, ids: &Tensor, per_row: usize) -> Result<Ranking> {
        let scores = decoder.scores(ids, |logits| logits.log_softmax(1))?;
        let per_row = per_row.min(scores.size(1));
        let (log_probabilities, tokens) = scores.topk(per_row, 1);
        drop(scores);
        decoder.start(&[&log_probabilities, &tokens])?;
        Ok(Ranking { per_row, tokens: tokens.try_to_data()?, log_probabilities: log_probabilities.try_to_data()? })
    }
}

impl Search {
    fn extend(&mut self, ranking: &Ranking, first_row: usize, ends: impl Fn(u32) -> bool, options: &GenerateOptions) {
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
            let is_last = ends(token);
            if is_last && rank >= options.beams {
                continue;
            }
            let tokens = [&beams[parent - first_row].tokens[..], &[token]].concat();
            let beam = Beam { tokens, log_probability: total(at), parent };
            if is_last {
                self.finished.push((score(&beam), beam.tokens));
            } else {
                self.running.push(beam);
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
