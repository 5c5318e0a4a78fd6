//! A batch of tokens, with all that says where its sequences lie.

use crate::{
    origin::{enter, require},
    prelude::*,
};

/// What a model of text takes: `[batch, time]` ids, and the keyword arguments that `transformers` has beside them.
///
/// A plain `&Tensor` converts to one. For [`Whisper`](super::Whisper)'s encoder, that tensor is the log-mel features.
///
/// ```
/// use oxyfuse::{models::*, prelude::*};
///
/// let model = Llama::new(LlamaConfig::new().layers(1).heads(2).width(16).hidden(32).vocab(50));
/// let texts = [vec![7, 3, 9], vec![4, 8]];
/// assert_eq!(model.forward_with(Inputs::padded(&texts, 0)).shape(), [2, 3, 50]);
/// assert_eq!(model.forward_with(Inputs::packed(&texts)).shape(), [1, 5, 50]);
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Inputs {
    pub(super) ids: Tensor,
    /// Bool
    pub(super) mask: Option<Tensor>,
    pub(super) token_types: Option<Tensor>,
    pub(super) positions: Option<Tensor>,
    pub(super) is_packed: bool,
}

impl Inputs {
    /// One whole sequence in each row.
    pub fn new(ids: &Tensor) -> Inputs {
        Inputs { ids: ids.clone(), mask: None, token_types: None, positions: None, is_packed: false }
    }

    /// A row for each sequence, filled up on the right with `padding` and masked, on the CPU.
    pub fn padded(sequences: &[impl AsRef<[u32]>], padding: u32) -> Inputs {
        let lengths = sequences.iter().map(|ids| ids.as_ref().len());
        let shape @ [_, time] = [sequences.len(), lengths.clone().max().unwrap_or(0)];
        let ids = sequences.iter().flat_map(|ids| (0..time).map(|at| *ids.as_ref().get(at).unwrap_or(&padding)));
        let inputs = Inputs::new(&Tensor::from_data(ids.map(i64::from).collect(), shape));
        let is_token: Vec<bool> = lengths.flat_map(|length| (0..time).map(move |at| at < length)).collect();
        if is_token.contains(&false) { inputs.mask(&Tensor::from_data(is_token, shape)) } else { inputs }
    }

    /// One row with the sequences one after another, none of which sees the others, on the CPU.
    pub fn packed(sequences: &[impl AsRef<[u32]>]) -> Inputs {
        let row = |values: Vec<i64>| Tensor::from_slice(&values, [1, values.len()]);
        let ids = sequences.iter().flat_map(|ids| ids.as_ref()).map(|&id| i64::from(id));
        let positions = sequences.iter().flat_map(|ids| 0..ids.as_ref().len() as i64);
        Inputs::new(&row(ids.collect())).packed_positions(&row(positions.collect()))
    }

    /// The `attention_mask`, which is zero or false for padding.
    #[track_caller]
    pub fn mask(self, mask: &Tensor) -> Inputs {
        Inputs { mask: Some(self.checked("mask", mask).to_dtype(DType::Bool)), ..self }
    }

    /// The `token_type_ids` of BERT and RoBERTa. Other families have none, and ignore them.
    #[track_caller]
    pub fn token_types(self, types: &Tensor) -> Inputs {
        Inputs { token_types: Some(self.checked("token_types", types)), ..self }
    }

    /// Each token's position, counted from zero in every family.
    #[track_caller]
    pub fn positions(self, positions: &Tensor) -> Inputs {
        Inputs { positions: Some(self.checked("positions", positions)), is_packed: false, ..self }
    }

    /// Likewise, for rows with several sequences. A position that does not follow the one before it starts a sequence.
    #[track_caller]
    pub fn packed_positions(self, positions: &Tensor) -> Inputs {
        Inputs { is_packed: true, ..self.positions(positions) }
    }

    /// Moves all of its tensors.
    #[track_caller]
    pub fn to(&self, device: Device) -> Inputs {
        let [mask, token_types, positions] =
            [&self.mask, &self.token_types, &self.positions].map(|x| x.as_ref().map(|x| x.to(device)));
        Inputs { ids: self.ids.to(device), mask, token_types, positions, ..*self }
    }

    /// The ids, from which labels are made.
    pub fn ids(&self) -> &Tensor {
        &self.ids
    }

    #[track_caller]
    fn checked(&self, op: &'static str, x: &Tensor) -> Tensor {
        let _op = enter(op);
        require!(x.shape() == self.ids.shape(), "it is {:?}, and the ids are {:?}", x.shape(), self.ids.shape());
        x.clone()
    }

    /// The batch and the time, which positions that are not given must have room for.
    #[track_caller]
    pub(super) fn tokens(&self, context: Option<usize>) -> [usize; 2] {
        let (_op, shape) = (enter("forward"), self.ids.shape());
        require!(shape.len() == 2, "the ids are {shape:?}, not [batch, time]");
        if let Some(context) = context.filter(|_| self.positions.is_none()) {
            require!(shape[1] <= context, "the ids are {shape:?}, not [batch, time] with a time of at most {context}");
        }
        [shape[0], shape[1]]
    }

    /// `[batch, 1, 1, time]`
    pub(super) fn key_mask(&self) -> Option<Tensor> {
        self.mask.as_ref().map(|mask| mask.reshape((mask.size(0), 1, 1, mask.size(1))))
    }

    /// What the tokens see of one another.
    pub(super) fn attention(&self, causal: bool) -> AttentionOptions {
        let options = self.key_mask().iter().fold(AttentionOptions::new().causal(causal), AttentionOptions::mask);
        match self.positions.as_ref().filter(|_| self.is_packed) {
            Some(positions) => options.sequence_ids(&positions.ne(positions.roll(1, 1) + 1).cumsum(1)),
            None => options,
        }
    }

    /// `[batch or 1, time, features]`, from a table with a row for each position.
    pub(super) fn look_up_positions(&self, table: &Embedding) -> Tensor {
        let first = || table.weight.tensor().narrow(0, 0, self.ids.size(1));
        self.positions.as_ref().map_or_else(first, |positions| table.forward(positions))
    }

    /// Bool, like the ids. It is for what gives one result a row, which packed rows would mix.
    #[track_caller]
    pub(super) fn one_sequence_a_row(&self) -> Tensor {
        let _op = enter("forward");
        require!(!self.is_packed, "there is one result for each row, so its sequences cannot be packed. Pad them");
        self.mask.clone().unwrap_or_else(|| Tensor::ones_like(&self.ids).to_dtype(DType::Bool))
    }
}

impl From<&Tensor> for Inputs {
    fn from(ids: &Tensor) -> Inputs {
        Inputs::new(ids)
    }
}

impl From<&Inputs> for Inputs {
    fn from(inputs: &Inputs) -> Inputs {
        inputs.clone()
    }
}

/// `[batch, width]`: of each row of `states`, the token with the highest rank, or the first of those.
pub(super) fn pick(states: &Tensor, ranks: &Tensor) -> Tensor {
    states.take_along_dim(&ranks.to_dtype(DType::I32).argmax_keepdim(1).unsqueeze(2), 1).squeeze(1)
}

/// Likewise, the last token for which this is true.
pub(super) fn pick_last(states: &Tensor, is_token: &Tensor) -> Tensor {
    pick(states, &(Tensor::positions(states.size(1), states.device()) * is_token))
}
