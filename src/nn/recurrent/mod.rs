//! Recurrent layers, and their cells.

mod cells;
mod layers;
mod stack;
mod steps;

pub use cells::{GruCell, LstmCell, RnnCell};
pub use layers::{Gru, Lstm, Rnn};
