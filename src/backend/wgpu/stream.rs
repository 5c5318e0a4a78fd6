//! The device's work, in order: it is recorded here, and submitted a plan at a time.

use super::{
    adapter::Gpu,
    tally::{self, Tally},
};
use crate::backend::{FAULT_ENTRIES, Fault};
use parking_lot::Mutex;
use std::{
    collections::VecDeque,
    panic::{self, AssertUnwindSafe},
    sync::{
        Arc,
        atomic::{AtomicU64, AtomicUsize, Ordering},
        mpsc,
    },
    time::{Duration, Instant},
};
use wgpu::BufferUsages;

type Outcome<T = ()> = Result<T, String>;

/// How many submissions the host may be ahead of the device.
const IN_FLIGHT: usize = 2;
/// Uploads are staged in host memory until they are submitted, so this many bytes of them are not left waiting.
const STAGED_BYTES: usize = 64 << 20;
/// Each write has a staging buffer of its own, which takes whole pages however short it is.
const LEAST_STAGED_BYTES: usize = 64 << 10;
const FAULT_BYTES: usize = FAULT_ENTRIES * size_of::<Fault>();
/// The most workgroups along one axis on any adapter.
const GROUPS_PER_AXIS: u32 = 65535;

/// A dispatch with its buffers.
pub(super) struct Launch {
    pub pipeline: wgpu::ComputePipeline,
    pub bind_group: wgpu::BindGroup,
    pub groups: u32,
    pub checks_indices: bool,
}

enum Command {
    Launch(Arc<Launch>),
    Copy { from: (wgpu::Buffer, u64), to: (wgpu::Buffer, u64), bytes: u64 },
    Clear { at: (wgpu::Buffer, u64), bytes: u64 },
}

struct Recording {
    commands: Vec<Command>,
    staged_bytes: usize,
    tally: Tally,
    /// Where the next submission ends by copying the tally to.
    receipt: Option<(wgpu::Buffer, u64)>,
    /// The next launches are timed, with these two timestamps.
    timer: Option<wgpu::QuerySet>,
    /// Submitted, and not yet seen to finish. The oldest first.
    flights: VecDeque<Flight>,
    spare_reports: Vec<wgpu::Buffer>,
}

struct Flight {
    index: wgpu::SubmissionIndex,
    /// The greatest that was set before any later flight.
    mark: u64,
    /// A copy of the watched faults, if it checked any index.
    report: Option<Mapping>,
}

/// A buffer that can be read once the work that was submitted before has finished.
struct Mapping {
    buffer: wgpu::Buffer,
    done: mpsc::Receiver<Result<(), wgpu::BufferAsyncError>>,
}

pub(super) struct Stream {
    pub gpu: &'static Gpu,
    /// Where kernels report bad indices. Each submission's are moved to `faults` when it is seen to finish.
    pub fault_table: wgpu::Buffer,
    pub faults: Vec<Fault>,
    /// How many of the first entries are copied back.
    pub watched_faults: AtomicUsize,
    /// The greatest mark that has been passed.
    passed: AtomicU64,
    recording: Mutex<Recording>,
    /// Held while flights are awaited, so that no thread returns before another has passed on its faults.
    landing: Mutex<()>,
}

impl Stream {
    pub fn new(gpu: &'static Gpu) -> Outcome<Stream> {
        let fault_table =
            gpu.buffer(FAULT_BYTES, BufferUsages::STORAGE | BufferUsages::COPY_SRC | BufferUsages::COPY_DST)?;
        let faults = (0..FAULT_ENTRIES).map(|_| Fault::default()).collect();
        let recording = Mutex::new(Recording {
            commands: Vec::new(),
            staged_bytes: 0,
            tally: Tally::new(gpu)?,
            receipt: None,
            timer: None,
            flights: VecDeque::new(),
            spare_reports: Vec::new(),
        });
        let (watched_faults, passed) = (AtomicUsize::new(1), AtomicU64::new(0));
        Ok(Stream { gpu, fault_table, faults, watched_faults, passed, recording, landing: Mutex::default() })
    }

    pub fn launch(&self, launches: impl IntoIterator<Item = Arc<Launch>>) -> Outcome {
        let mut recording = self.recording.lock();
        recording.commands.extend(launches.into_iter().map(Command::Launch));
        recording.timer.take().map_or(Ok(()), |timer| self.flush(&mut recording, Some(&timer)))
    }

    /// Whole words are copied. Every block has room for that.
    pub fn copy(&self, from: (wgpu::Buffer, u64), to: (wgpu::Buffer, u64), bytes: usize) {
        self.recording.lock().commands.push(Command::Copy { from, to, bytes: bytes.next_multiple_of(4) as u64 });
    }

    /// Likewise.
    pub fn clear(&self, at: (wgpu::Buffer, u64), bytes: usize) {
        self.recording.lock().commands.push(Command::Clear { at, bytes: bytes.next_multiple_of(4) as u64 });
    }

    pub fn upload(&self, bytes: &[u8], (buffer, offset): (wgpu::Buffer, u64)) -> Outcome {
        for (piece, offset) in bytes.chunks(STAGED_BYTES).zip((offset..).step_by(STAGED_BYTES)) {
            let mut recording = self.recording.lock();
            // A write lands ahead of all the commands that are submitted with it.
            if !recording.commands.is_empty() {
                self.flush(&mut recording, None)?;
            }
            let (words, rest) = piece.as_chunks::<4>();
            if !words.is_empty() {
                self.gpu.queue.write_buffer(&buffer, offset, words.as_flattened());
            }
            if !rest.is_empty() {
                self.gpu.queue.write_buffer(&buffer, offset + 4 * words.len() as u64, &[rest, &[0; 3]].concat()[..4]);
            }
            recording.staged_bytes += piece.len().max(LEAST_STAGED_BYTES);
            if recording.staged_bytes >= STAGED_BYTES {
                drop(recording);
                self.pace(0)?;
            }
        }
        self.gpu.health()
    }

    pub fn download(&self, from: (wgpu::Buffer, u64), into: &mut [u8]) -> Outcome {
        let words = into.len().next_multiple_of(4);
        // At the limit of a buffer's size, the receipt has no room beside the data.
        if words + tally::RECEIPT_BYTES > self.gpu.hardware.binding_bytes {
            let (first, second) = into.split_at_mut(words / 8 * 4);
            self.download(from.clone(), first)?;
            return self.download((from.0, from.1 + first.len() as u64), second);
        }
        let buffer = self.readable_buffer(words + tally::RECEIPT_BYTES)?;
        let due = {
            let mut recording = self.recording.lock();
            recording.commands.push(Command::Copy { from, to: (buffer.clone(), 0), bytes: words as u64 });
            recording.receipt = Some((buffer.clone(), words as u64));
            self.flush(&mut recording, None)?;
            recording.tally.due()
        };
        let (mapping, mut is_whole) = (Mapping::start(buffer), false);
        self.wait()?;
        self.read(&mapping, |bytes| {
            is_whole = bytes[words..] == due;
            into.copy_from_slice(&bytes[..into.len()]);
        })?;
        if is_whole { Ok(()) } else { Err(self.gpu.fail("the system stopped some of the GPU's work before it ended")) }
    }

    fn submit(&self) -> Outcome {
        self.flush(&mut self.recording.lock(), None)
    }

    pub fn wait(&self) -> Outcome {
        self.submit().and_then(|()| self.land_all_but(0))
    }

    /// Marks the end of the work so far, and gives the greatest mark that has been passed.
    pub fn pace(&self, mark: u64) -> Outcome<u64> {
        let mut recording = self.recording.lock();
        self.flush(&mut recording, None)?;
        let is_flying = recording.flights.back_mut().map(|flight| flight.mark = flight.mark.max(mark)).is_some();
        drop(recording);
        self.land_all_but(IN_FLIGHT)?;
        Ok(if is_flying { self.passed.load(Ordering::Acquire) } else { mark })
    }

    /// By the device's timestamps if it has them, and else by the host's clock, which counts the submission too.
    pub fn time(&self, launch: impl FnOnce()) -> Outcome<Duration> {
        let Gpu { device, queue, .. } = self.gpu;
        self.wait()?;
        if !device.features().contains(wgpu::Features::TIMESTAMP_QUERY) {
            let start = Instant::now();
            launch();
            return self.wait().map(|()| start.elapsed());
        }
        let timer = device.create_query_set(&wgpu::QuerySetDescriptor {
            label: None,
            ty: wgpu::QueryType::Timestamp,
            count: 2,
        });
        self.recording.lock().timer = Some(timer.clone());
        launch();
        if self.recording.lock().timer.take().is_some() {
            return Ok(Duration::ZERO);
        }
        let mut ticks = [0u64; 2];
        let resolved = self.gpu.buffer(size_of_val(&ticks), BufferUsages::QUERY_RESOLVE | BufferUsages::COPY_SRC)?;
        let mut encoder = device.create_command_encoder(&Default::default());
        encoder.resolve_query_set(&timer, 0..2, &resolved, 0);
        self.wait()?;
        queue.submit([encoder.finish()]);
        self.download((resolved, 0), bytemuck::cast_slice_mut(&mut ticks))?;
        let nanoseconds = ticks[1].saturating_sub(ticks[0]) as f64 * f64::from(queue.get_timestamp_period());
        Ok(Duration::from_nanos(nanoseconds as u64))
    }

    fn readable_buffer(&self, bytes: usize) -> Outcome<wgpu::Buffer> {
        self.gpu.buffer(bytes, BufferUsages::MAP_READ | BufferUsages::COPY_DST)
    }

    fn flush(&self, recording: &mut Recording, timer: Option<&wgpu::QuerySet>) -> Outcome {
        if recording.commands.is_empty() && recording.staged_bytes == 0 {
            return self.gpu.health();
        }
        let checks = |command: &Command| matches!(command, Command::Launch(launch) if launch.checks_indices);
        let fault_bytes = self.watched_faults.load(Ordering::Relaxed).next_power_of_two() * size_of::<Fault>();
        recording.spare_reports.retain(|spare| spare.size() == fault_bytes as u64);
        let report = (recording.commands.iter().any(checks))
            .then(|| recording.spare_reports.pop().map_or_else(|| self.readable_buffer(fault_bytes), Ok))
            .transpose()?;
        let mut encoder = self.gpu.device.create_command_encoder(&Default::default());
        let tally = &mut recording.tally;
        if recording.staged_bytes > 0 {
            tally.note_writes();
        }
        encode(&mut encoder, &recording.commands, timer, tally);
        if let Some(report) = &report {
            encoder.copy_buffer_to_buffer(&self.fault_table, 0, report, 0, report.size());
            encoder.clear_buffer(&self.fault_table, 0, Some(report.size()));
            tally.note_copies();
        }
        tally.close(&mut encoder, recording.receipt.take());
        recording.commands.clear();
        recording.staged_bytes = 0;
        let index = self.gpu.queue.submit([encoder.finish()]);
        self.gpu.health()?;
        let index = index.ok_or_else(|| self.gpu.fail("the device was lost"))?;
        recording.flights.push_back(Flight { index, mark: 0, report: report.map(Mapping::start) });
        Ok(())
    }

    fn land_all_but(&self, kept: usize) -> Outcome {
        let _landing = self.landing.lock();
        let flights: Vec<Flight> = {
            let flights = &mut self.recording.lock().flights;
            flights.drain(..flights.len().saturating_sub(kept)).collect()
        };
        for Flight { index, mark, report } in flights {
            self.poll(wgpu::PollType::Wait { submission_index: Some(index), timeout: None })?;
            if let Some(report) = report {
                self.read(&report, |bytes| self.pass_on_faults(bytes))?;
                self.recording.lock().spare_reports.push(report.buffer);
            }
            self.passed.fetch_max(mark, Ordering::Release);
        }
        Ok(())
    }

    fn pass_on_faults(&self, report: &[u8]) {
        for (fault, entry) in self.faults.iter().zip(report.chunks(size_of::<Fault>())) {
            let [site, index] = bytemuck::pod_read_unaligned::<[u64; 2]>(entry);
            if site != 0 {
                fault.index.store(index, Ordering::Relaxed);
                fault.site.store(site, Ordering::Release);
            }
        }
    }

    fn poll(&self, how: wgpu::PollType) -> Outcome {
        // wgpu panics if it finds the device lost while it waits.
        let polled = panic::catch_unwind(AssertUnwindSafe(|| self.gpu.device.poll(how)));
        self.gpu.health()?;
        polled.map_err(|_| self.gpu.fail("the device was lost"))?.map(drop).map_err(|error| error.to_string())
    }

    fn read(&self, mapping: &Mapping, look: impl FnOnce(&[u8])) -> Outcome {
        // The work has finished, but the callback may be in the hands of another thread's poll, or of the next.
        let mapped = loop {
            match mapping.done.try_recv() {
                Ok(mapped) => break mapped,
                Err(mpsc::TryRecvError::Empty) => self.poll(wgpu::PollType::Poll)?,
                Err(mpsc::TryRecvError::Disconnected) => return Err("a read was abandoned".to_owned()),
            }
        };
        mapped.map_err(|error| error.to_string())?;
        look(&mapping.buffer.get_mapped_range(..).map_err(|error| error.to_string())?);
        mapping.buffer.unmap();
        Ok(())
    }
}

impl Mapping {
    fn start(buffer: wgpu::Buffer) -> Mapping {
        let (sender, done) = mpsc::channel();
        buffer.map_async(wgpu::MapMode::Read, .., move |mapped| drop(sender.send(mapped)));
        Mapping { buffer, done }
    }
}

/// Each run of launches is one compute pass.
fn encode(encoder: &mut wgpu::CommandEncoder, commands: &[Command], timer: Option<&wgpu::QuerySet>, tally: &mut Tally) {
    for run in commands.chunk_by(|a, b| matches!((a, b), (Command::Launch(_), Command::Launch(_)))) {
        match &run[0] {
            Command::Copy { from, to, bytes } => encoder.copy_buffer_to_buffer(&from.0, from.1, &to.0, to.1, *bytes),
            Command::Clear { at, bytes } => encoder.clear_buffer(&at.0, at.1, Some(*bytes)),
            Command::Launch(_) => {}
        }
        if !matches!(run[0], Command::Launch(_)) {
            tally.note_copies();
            continue;
        }
        let timestamp_writes = timer.map(|query_set| wgpu::ComputePassTimestampWrites {
            query_set,
            beginning_of_pass_write_index: Some(0),
            end_of_pass_write_index: Some(1),
        });
        tally.pass(encoder, timestamp_writes, |pass| {
            for command in run {
                if let Command::Launch(launch) = command {
                    let rows = launch.groups.div_ceil(GROUPS_PER_AXIS);
                    pass.set_pipeline(&launch.pipeline);
                    pass.set_bind_group(0, &launch.bind_group, &[]);
                    pass.dispatch_workgroups(launch.groups.div_ceil(rows), rows, 1);
                }
            }
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    #[ignore = "needs an adapter"]
    fn wgpu_work_that_the_system_skips_fails_every_later_read() {
        // Each does on the host what a submission does, and keeps one part of it from the device.
        let skips: [fn(&Gpu, &mut Tally); 3] = [
            |gpu, tally| tally.pass(&mut gpu.device.create_command_encoder(&Default::default()), None, |_| ()),
            |gpu, tally| {
                tally.note_copies();
                tally.close(&mut gpu.device.create_command_encoder(&Default::default()), None);
            },
            |gpu, tally| {
                tally.note_writes();
                tally.undo_marks();
                let mut encoder = gpu.device.create_command_encoder(&Default::default());
                tally.close(&mut encoder, None);
                gpu.queue.submit([encoder.finish()]);
            },
        ];
        for skip in skips {
            let mut gpu = Gpu::open(0).unwrap();
            gpu.skips_work = true;
            let stream = Stream::new(Box::leak(Box::new(gpu))).unwrap();
            let buffer = || (stream.gpu.buffer(8, BufferUsages::COPY_SRC | BufferUsages::COPY_DST).unwrap(), 0);
            let (from, to, mut read) = (buffer(), buffer(), [0; 5]);
            for byte in 1..4 {
                stream.upload(&[byte; 5], from.clone()).unwrap();
                stream.copy(from.clone(), to.clone(), 5);
                stream.download(to.clone(), &mut read).unwrap();
                assert_eq!(read, [byte; 5]);
            }
            skip(stream.gpu, &mut stream.recording.lock().tally);
            for _ in 0..2 {
                assert!(stream.download(to.clone(), &mut read).unwrap_err().contains("stopped some"));
            }
        }
    }
}
