//! The two kinds of step: a chunk of one prompt, and the next tokens of a batch.

use super::{
    completion::Choice,
    options::EngineOptions,
    runner::{Layout, Runner, Span, bucket},
    sampler::{Draw, choose},
    sequence::{Phase, Sequence},
};
use crate::{LanguageModel, Result};
use std::sync::Arc;

/// The shortest chunk.
const LEAST_CHUNK: usize = 16;

pub(super) struct Steps {
    pub target: Runner,
    /// With how many tokens it guesses. Its pools have the same pages as the target's.
    draft: Option<(Runner, usize)>,
    pub batch: usize,
    pub chunk: usize,
    pub drafted: u64,
    pub accepted: u64,
}

impl Steps {
    pub fn new(model: Arc<dyn LanguageModel>, options: &EngineOptions, pages: usize) -> Result<Steps> {
        let target = Runner::new(model, pages)?;
        let draft = options.draft.clone().map(|(model, tokens)| Runner::new(model, pages).map(|own| (own, tokens)));
        let (batch, chunk) = (options.batch, options.chunk);
        Ok(Steps { target, draft: draft.transpose()?, batch, chunk, drafted: 0, accepted: 0 })
    }

    /// The most tokens that a draft may add to this sequence.
    pub fn guesses_for(&self, sequence: &Sequence) -> usize {
        // A hook may keep state, so it must see no token that is taken back.
        let most = self.draft.as_ref().filter(|_| sequence.sampling.options.hook.is_none()).map_or(0, |draft| draft.1);
        most.min(sequence.limit - sequence.tokens.len() - 1)
    }

    /// The tokens whose keys and values no step will write again. The draft redoes the last cached one, which it has
    /// not seen if all its guesses were right.
    pub fn settled<'a>(&self, tokens: &'a [u32], cached: usize) -> &'a [u32] {
        &tokens[..cached.saturating_sub(usize::from(self.draft.is_some()))]
    }

    pub fn clear(&mut self) {
        self.target.clear();
        self.draft.iter_mut().for_each(|(draft, _)| draft.clear());
    }

    /// Reads a chunk, and after the last chooses a token. Gives the chunk's length with its padding.
    pub fn prefill(&mut self, sequence: &mut Sequence) -> Result<usize> {
        let (start, end) = (sequence.cached, sequence.tokens.len().min(sequence.cached + self.chunk));
        let span = Span { tokens: &sequence.tokens[..end], start, pages: &sequence.table.pages };
        let layout = Layout { rows: 1, time: bucket(end - start, LEAST_CHUNK).min(self.chunk), scores_each: false };
        if let Some((draft, _)) = &mut self.draft {
            drop(draft.logits(&[span], layout));
            draft.start(&[])?;
        }
        // The logits are stored and the choice is a plan of its own, so that a chunk's plan serves any options.
        let logits = self.target.logits(&[span], layout);
        self.target.start(&[&logits])?;
        if end < sequence.tokens.len() {
            sequence.cached = end;
        } else {
            let draw = Draw { tokens: &sequence.tokens, sampling: &sequence.sampling };
            sequence.push(choose(&self.target, logits, &[Some(draw)])?.remove(0));
        }
        Ok(layout.time)
    }

    /// Gives each sequence a token, and one more for each guess of the draft's that is right.
    pub fn decode(&mut self, sequences: &mut [&mut Sequence]) -> Result<()> {
        let rows = bucket(sequences.len(), 1).min(self.batch);
        let lengths: Vec<usize> = sequences.iter().map(|sequence| sequence.tokens.len()).collect();
        let choices = self.guess(sequences, rows).and_then(|()| self.score(sequences, &lengths, rows));
        let guesses = sequences.iter_mut().zip(lengths).map(|(sequence, length)| sequence.tokens.split_off(length));
        let (guesses, mut choices) = (guesses.collect::<Vec<_>>(), choices?.into_iter());

        for (sequence, guesses) in sequences.iter_mut().zip(guesses) {
            self.drafted += guesses.len() as u64;
            let own: Vec<Result<Choice>> = choices.by_ref().take(guesses.len() + 1).collect();
            for (at, choice) in own.into_iter().enumerate() {
                let was_guessed = choice.as_ref().is_ok_and(|choice| guesses.get(at) == Some(&choice.id));
                self.accepted += u64::from(was_guessed);
                sequence.push(choice);
                if !was_guessed || sequence.phase == Phase::Ended {
                    break;
                }
            }
        }
        Ok(())
    }

    /// Appends the draft's guesses to the sequences' tokens.
    fn guess(&mut self, sequences: &mut [&mut Sequence], rows: usize) -> Result<()> {
        let counts: Vec<usize> = sequences.iter().map(|sequence| self.guesses_for(sequence)).collect();
        let Some((draft, _)) = &mut self.draft else { return Ok(()) };
        // The first round also keeps the draft's pages up to date for the sequences that take no guess.
        for round in 0..counts.iter().copied().fold(1, usize::max) {
            let time = if round == 0 { 2 } else { 1 };
            let each = || sequences.iter().zip(&counts);
            let spans = each().filter(|&(_, &count)| round < count.max(1)).map(|(sequence, _)| span(sequence, time));
            let logits = draft.logits(&spans.collect::<Vec<_>>(), Layout { rows, time, scores_each: false });
            let draws = each().filter(|&(_, &count)| round < count.max(1)).map(|(sequence, &count)| {
                (round < count).then_some(Draw { tokens: &sequence.tokens, sampling: &sequence.sampling })
            });
            let draws: Vec<_> = draws.chain(std::iter::repeat(None)).take(rows).collect();
            let choices = choose(draft, logits, &draws)?;
            let guessing = sequences.iter_mut().zip(&counts).filter(|&(_, &count)| round < count);
            for ((sequence, _), choice) in guessing.zip(choices) {
                // Any token that the target knows will do, as a wrong guess only costs time.
                sequence.tokens.push(choice.map_or(0, |choice| choice.id.min(self.target.vocab as u32 - 1)));
            }
        }
        Ok(())
    }

    /// The target's choice after each sequence's first `length` tokens, and after each guess that follows them.
    fn score(&mut self, sequences: &[&mut Sequence], lengths: &[usize], rows: usize) -> Result<Vec<Result<Choice>>> {
        let time = 1 + self.draft.as_ref().map_or(0, |draft| draft.1);
        let (mut spans, mut draws) = (Vec::new(), Vec::new());
        for (sequence, &length) in sequences.iter().zip(lengths) {
            let (tokens, sampling) = (&sequence.tokens, &sequence.sampling);
            let count = tokens.len() - length + 1;
            spans.push(span(sequence, count));
            draws.extend(std::iter::repeat_n(None, time - count));
            draws.extend((length..=tokens.len()).map(|end| Some(Draw { tokens: &tokens[..end], sampling })));
        }
        draws.resize(rows * time, None);
        let logits = self.target.logits(&spans, Layout { rows, time, scores_each: true });
        choose(&self.target, logits, &draws)
    }
}

/// A sequence's last so many tokens.
fn span(sequence: &Sequence, count: usize) -> Span<'_> {
    Span { tokens: &sequence.tokens, start: sequence.tokens.len() - count, pages: &sequence.table.pages }
}
