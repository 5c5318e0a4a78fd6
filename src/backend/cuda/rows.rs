//! Scan, sort, selection and transposition, on the hand-written kernels.

use super::{
    Cuda,
    call::{CallArguments, Prepared},
    driver::{Failure, Function, Outcome, Stream},
    nvrtc::{KEYS, MERGE, SCAN, SELECT, SORT, TRANSPOSE},
};
use crate::{
    dtype::DType,
    ir::{op::Combiner, plan::Call},
};
use std::sync::Arc;

pub(super) const THREADS: u32 = 256;
const SORT_THREADS: u32 = 512;
/// The elements that a block sorts in shared memory.
const TILE: u64 = 2048;
/// Of the square that a block transposes.
const TURNED_SIDE: u64 = 128;

/// A grid for `work` items, `per_block` to a block.
pub(super) fn grid(work: u64, per_block: u64) -> Outcome<[u32; 2]> {
    let blocks = i32::try_from(work.div_ceil(per_block));
    blocks.map(|blocks| [blocks as u32, 1]).map_err(|_| Failure(format!("{work} items are too many for one launch")))
}

struct Scan {
    function: Arc<Function>,
    rows: u64,
    length: u64,
}

pub(super) fn scan(cuda: &Cuda, call: &Call, combiner: Combiner) -> Outcome<Arc<dyn Prepared>> {
    let input = &call.inputs[0];
    let function = cuda.kernels.one(&scan_source(input.dtype, combiner))?;
    Ok(Arc::new(Scan { function, rows: input.shape[0] as u64, length: input.shape[1] as u64 }))
}

fn scan_source(dtype: DType, combiner: Combiner) -> String {
    let (identity, combine) = match combiner {
        Combiner::Sum => (0, '+'),
        Combiner::Prod => (1, '*'),
        Combiner::Max | Combiner::Min => unreachable!("only sums and products are scanned"),
    };
    // Unsigned arithmetic wraps, and gives the same bits.
    let element = if dtype.is_float() { dtype } else { DType::U64 };
    format!("typedef {element} Element;\n#define IDENTITY {identity}\n#define COMBINE {combine}\n{}", SCAN.text)
}

impl Prepared for Scan {
    fn workspace_bytes(&self) -> usize {
        0
    }

    fn launch(&self, arguments: CallArguments<'_>, stream: Stream) -> Outcome {
        let ([source, result], blocks) = (arguments.ends(), grid(self.rows, u64::from(THREADS / 32))?);
        self.function.launch(stream, blocks, THREADS, &mut [source, result, self.rows, self.length])
    }
}

struct Sort {
    /// The kernel that sorts runs, and the one that merges them if a row has several.
    functions: Vec<Arc<Function>>,
    rows: u64,
    length: u64,
}

pub(super) fn argsort(cuda: &Cuda, call: &Call, descending: bool) -> Outcome<Arc<dyn Prepared>> {
    let input = &call.inputs[0];
    let (rows, length, source) = (input.shape[0] as u64, input.shape[1] as u64, sort_source(input.dtype, descending));
    let sources: Vec<&str> = [source.as_str()].into_iter().chain((length > TILE).then_some(MERGE.text)).collect();
    Ok(Arc::new(Sort { functions: cuda.kernels.load(&sources, || ())?.0, rows, length }))
}

fn sort_source(dtype: DType, descending: bool) -> String {
    let flip = if descending { u64::MAX } else { 0 };
    format!("typedef {dtype} Element;\n#define FLIP {flip}ull\n#define TILE {TILE}u\n{}{}", KEYS.text, SORT.text)
}

impl Prepared for Sort {
    /// Merges go to and fro between two arrays of keys, and between the result and a second array of positions.
    fn workspace_bytes(&self) -> usize {
        if self.length > TILE { (3 * 8 * self.rows * self.length) as usize } else { 0 }
    }

    fn launch(&self, arguments: CallArguments<'_>, stream: Stream) -> Outcome {
        let (rows, length, [source, result]) = (self.rows, self.length, arguments.ends());
        let (elements, run) = (rows * length, length.next_power_of_two().min(TILE));
        let merges = (length.next_power_of_two() / run).ilog2();
        let spare = |array: u64| arguments.workspace + array * 8 * elements;
        // The keys and the positions while so many merges are left.
        let arrays = |left: u32| if left.is_multiple_of(2) { [spare(0), result] } else { [spare(1), spare(2)] };

        let [keys, positions] = arrays(merges);
        let mut words = [source, positions, if merges > 0 { keys } else { 0 }, rows, length, run];
        self.functions[0].launch(stream, grid(rows * length.next_multiple_of(run), TILE)?, SORT_THREADS, &mut words)?;
        (0..merges).try_for_each(|merge| {
            let (from, to) = (arrays(merges - merge), arrays(merges - merge - 1));
            let mut words = [from[0], from[1], to[0], to[1], elements, length, run << merge];
            self.functions[1].launch(stream, grid(elements, THREADS.into())?, THREADS, &mut words)
        })
    }
}

struct Select {
    function: Arc<Function>,
    rank: u64,
}

pub(super) fn select(cuda: &Cuda, call: &Call, rank: usize) -> Outcome<Arc<dyn Prepared>> {
    let function = cuda.kernels.one(&select_source(call.inputs[0].dtype))?;
    Ok(Arc::new(Select { function, rank: rank as u64 }))
}

fn select_source(dtype: DType) -> String {
    format!("typedef {dtype} Element;\n{}{}", KEYS.text, SELECT.text)
}

impl Prepared for Select {
    fn workspace_bytes(&self) -> usize {
        0
    }

    fn launch(&self, arguments: CallArguments<'_>, stream: Stream) -> Outcome {
        let ([source, result], shape) = (arguments.ends(), &arguments.call.inputs[0].shape);
        self.function.launch(
            stream,
            grid(shape[0] as u64, 1)?,
            THREADS,
            &mut [source, result, shape[1] as u64, self.rank],
        )
    }
}

struct Transpose(Arc<Function>);

pub(super) fn transpose(cuda: &Cuda) -> Outcome<Arc<dyn Prepared>> {
    Ok(Arc::new(Transpose(cuda.kernels.one(TRANSPOSE.text)?)))
}

impl Prepared for Transpose {
    fn workspace_bytes(&self) -> usize {
        0
    }

    fn launch(&self, arguments: CallArguments<'_>, stream: Stream) -> Outcome {
        let ([source, result], [rows, columns]) =
            (arguments.ends(), [0, 1].map(|dim| arguments.call.inputs[0].shape[dim] as u64));
        let blocks = grid(rows.div_ceil(TURNED_SIDE) * columns.div_ceil(TURNED_SIDE), 1)?;
        self.0.launch(stream, blocks, THREADS, &mut [source, result, rows, columns])
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::backend::cuda::{libraries, nvrtc};

    #[test]
    #[ignore = "needs NVRTC"]
    fn nvrtc_compiles_every_hand_written_kernel() {
        libraries::nvrtc_version().expect("NVRTC is found");
        let sources = [DType::F32, DType::F64, DType::I64, DType::U64].into_iter().flat_map(|dtype| {
            [
                scan_source(dtype, Combiner::Sum),
                scan_source(dtype, Combiner::Prod),
                sort_source(dtype, dtype.is_float()),
                select_source(dtype),
            ]
        });
        for source in sources.chain([MERGE, TRANSPOSE, nvrtc::PIVOTS, nvrtc::POINTERS].map(|file| file.text.to_owned()))
        {
            nvrtc::compile(&source, 75).unwrap_or_else(|failure| panic!("{}", failure.0));
        }
    }
}
