//! Compiles kernels to cubins, which are cached in memory and on disk by all that went into them.

use super::{
    api::Nvrtc,
    disk::DiskCache,
    driver::{Context, Failure, Function, Module, Outcome, older_card},
    libraries::{self, NVRTC},
};
use cudarc::nvrtc::{result::NvrtcError, sys::nvrtcResult};
use lru::LruCache;
use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use std::{
    cmp::Reverse,
    ffi::{CStr, CString, c_char},
    num::NonZero,
    ptr::{null, null_mut},
    sync::{
        Arc,
        atomic::{AtomicU64, AtomicUsize, Ordering},
    },
    thread,
};
use xxhash_rust::xxh3::xxh3_128;

/// A file of `kernels-cuda`.
pub(super) struct Embedded {
    pub text: &'static str,
    hash: u64,
}

include!(concat!(env!("OUT_DIR"), "/kernels_cuda.rs"));

/// Without contraction, a value has the same bits in every kernel that redoes it, so it equals its own maximum.
const OPTIONS: [&CStr; 2] = [c"--fmad=false", c"--std=c++17"];
pub(super) const LOADED_KERNELS: NonZero<usize> = NonZero::new(4096).unwrap();
/// The most kernels that share a program, and the longest source that does.
const BUNDLED_KERNELS: usize = 8;
const BUNDLED_BYTES: usize = 16 << 10;

/// A kernel's key and its source.
type Keyed<'a> = (u128, &'a str);
type Cubin = Arc<[u8]>;

pub(super) struct Kernels {
    context: &'static Context,
    /// All but the source that a cubin depends on.
    pub recipe: String,
    disk: DiskCache,
    loaded: Mutex<LruCache<u128, Arc<Function>>>,
    compiled: AtomicU64,
}

fn api() -> Outcome<&'static Nvrtc> {
    NVRTC.as_ref().ok_or_else(|| Failure("NVRTC was not found".into()))
}

/// The cubin of a source that follows the prelude, or the compiler's complaint.
pub(crate) fn compile(source: &str, architecture: u32) -> Outcome<Vec<u8>> {
    let c_string = |text: String| CString::new(text).map_err(|error| Failure(error.to_string()));
    let (api, text) = (api()?, c_string(format!("{}\n#line 1\n{source}", PRELUDE.text))?);
    // Only the variant that no later GPU runs has `wgmma`.
    let target = c_string(format!("-arch=sm_{architecture}{}", if architecture == 90 { "a" } else { "" }))?;
    // It then reads no declarations of textures or of the runtime, which takes a tenth of a short kernel's time.
    let minimal = (libraries::nvrtc_version() >= Some((12, 4))).then_some(c"--minimal");
    let options: Vec<_> = OPTIONS.into_iter().chain(minimal).chain([&*target]).map(CStr::as_ptr).collect();
    let (failed, mut program) = (|error: NvrtcError| Failure(format!("NVRTC gave {:?}", error.0)), null_mut());
    // SAFETY: the program and the strings live until the last line, and each buffer has the size that NVRTC asks for.
    unsafe {
        (api.nvrtcCreateProgram)(&mut program, text.as_ptr(), c"kernel.cu".as_ptr(), 0, null(), null())
            .result()
            .map_err(failed)?;
        let output = |measure: unsafe extern "C" fn(_, *mut usize) -> nvrtcResult,
                      copy: unsafe extern "C" fn(_, *mut c_char) -> nvrtcResult| {
            let mut size = 0;
            measure(program, &mut size).result()?;
            let mut bytes = vec![0u8; size];
            copy(program, bytes.as_mut_ptr().cast()).result().map(|()| bytes)
        };
        let compiled = (api.nvrtcCompileProgram)(program, options.len() as i32, options.as_ptr()).result();
        // An older card's cubin would not load, but the driver compiles its PTX.
        let (measure, copy) = match older_card() {
            Some(_) => (api.nvrtcGetPTXSize, api.nvrtcGetPTX),
            None => (api.nvrtcGetCUBINSize, api.nvrtcGetCUBIN),
        };
        let cubin = compiled.and_then(|()| output(measure, copy)).map_err(|error| {
            let log = output(api.nvrtcGetProgramLogSize, api.nvrtcGetProgramLog).unwrap_or_default();
            Failure(format!("{}: {}", failed(error).0, String::from_utf8_lossy(&log).trim_end_matches(['\0', '\n'])))
        });
        (api.nvrtcDestroyProgram)(&mut program).result().map_err(failed).and(cubin)
    }
}

impl Kernels {
    pub fn new(context: &'static Context) -> Outcome<Kernels> {
        let (architecture, version) = (context.architecture, libraries::nvrtc_version().unwrap_or_default());
        let (api, mut count, mut targets) = (api()?, 0, Vec::new());
        // SAFETY: the buffer has the length that it asks for.
        unsafe {
            if (api.nvrtcGetNumSupportedArchs)(&mut count).result().is_ok() {
                targets.resize(count as usize, 0);
                (api.nvrtcGetSupportedArchs)(targets.as_mut_ptr());
            }
        }
        if architecture < 75 {
            return Err(Failure(format!(
                "the {} is sm_{architecture}, and oxyfuse needs sm_75 or later",
                context.name
            )));
        }
        if !targets.contains(&(architecture as i32)) {
            return Err(Failure(format!(
                "NVRTC {}.{} is too old for sm_{architecture}. Update it",
                version.0, version.1
            )));
        }
        let form = if older_card().is_some() { "ptx" } else { "named" };
        let recipe = format!("{form} {version:?} {architecture} {OPTIONS:?} {}\n", PRELUDE.hash);
        Ok(Kernels {
            context,
            recipe,
            disk: DiskCache::of_cubins(),
            loaded: Mutex::new(LruCache::new(LOADED_KERNELS)),
            compiled: AtomicU64::new(0),
        })
    }

    pub fn compiled(&self) -> u64 {
        self.compiled.load(Ordering::Relaxed)
    }

    pub fn one(&self, source: &str) -> Outcome<Arc<Function>> {
        Ok(self.load(&[source], || ())?.0.remove(0))
    }

    /// The kernel named `fused` of each source. Those not cached are compiled on other threads while `meanwhile` runs.
    pub fn load<R>(&self, sources: &[&str], meanwhile: impl FnOnce() -> R) -> Outcome<(Vec<Arc<Function>>, R)> {
        let keys: Vec<u128> =
            sources.iter().map(|source| xxh3_128([&self.recipe, *source].concat().as_bytes())).collect();
        // Not locked throughout, as `meanwhile` may load kernels too.
        let mut loaded = self.loaded.lock();
        let mut found: FxHashMap<u128, Arc<Function>> =
            keys.iter().filter_map(|key| Some((*key, loaded.get(key)?.clone()))).collect();
        drop(loaded);
        let missing: FxHashMap<u128, &str> =
            keys.iter().copied().zip(sources.iter().copied()).filter(|(key, _)| !found.contains_key(key)).collect();
        let threads = rayon::current_num_threads();
        let bundles = bundles(missing.into_iter().collect(), threads);

        let (next, cubins) = (AtomicUsize::new(0), Mutex::new(Vec::new()));
        let work = || {
            while let Some(bundle) = bundles.get(next.fetch_add(1, Ordering::Relaxed)) {
                let own = self.cubins(bundle);
                cubins.lock().push(own);
            }
        };
        // Threads of its own: rayon's may all be waiting for this device.
        let result = thread::scope(|scope| {
            for _ in 0..bundles.len().min(threads) {
                let _ = thread::Builder::new().stack_size(16 << 20).spawn_scoped(scope, work);
            }
            meanwhile()
        });
        work();
        let mut modules: FxHashMap<Cubin, Arc<Module>> = FxHashMap::default();
        for (key, cubin) in cubins.into_inner().into_iter().collect::<Outcome<Vec<_>>>()?.into_iter().flatten() {
            let module = modules.get(&cubin).cloned().map_or_else(|| Module::load(self.context, &cubin), Ok)?;
            let function = Arc::new(module.function(&CString::new(name(key)).expect("it has no zero byte"))?);
            modules.insert(cubin, module);
            self.loaded.lock().put(key, function.clone());
            found.insert(key, function);
        }
        Ok((keys.iter().map(|key| found[key].clone()).collect(), result))
    }

    fn cubins(&self, bundle: &[Keyed<'_>]) -> Outcome<Vec<(u128, Cubin)>> {
        let (mut cubins, mut missing) = (Vec::new(), Vec::new());
        for &(key, source) in bundle {
            match self.disk.read(key) {
                Some(cubin) => cubins.push((key, cubin.into())),
                None => missing.push((key, source)),
            }
        }
        if !missing.is_empty() {
            let cubin: Cubin = compile(&joined(&missing), self.context.architecture)?.into();
            self.compiled.fetch_add(missing.len() as u64, Ordering::Relaxed);
            self.disk.write(&Vec::from_iter(missing.iter().map(|&(key, _)| key)), &cubin);
            cubins.extend(missing.iter().map(|&(key, _)| (key, cubin.clone())));
        }
        Ok(cubins)
    }
}

fn name(key: u128) -> String {
    format!("fused_{key:032x}")
}

/// NVRTC takes nearly as long to start a program as to compile a short kernel, and it starts one at a time. So several kernels
/// share a program: with many threads, about the root of their number. The longest come first, and alone.
fn bundles(mut kernels: Vec<Keyed<'_>>, threads: usize) -> Vec<Vec<Keyed<'_>>> {
    kernels.sort_unstable_by_key(|&(key, source)| (Reverse(source.len()), key));
    let (long, short) = kernels.split_at(kernels.partition_point(|(_, source)| source.len() > BUNDLED_BYTES));
    let size = (short.len() / (2 * threads.max(2))).max((2 * short.len() / 3).isqrt()).clamp(1, BUNDLED_KERNELS);
    long.chunks(1).chain(short.chunks(size)).map(<[_]>::to_vec).collect()
}

/// One source, in which each kernel has the name of its key.
pub(crate) fn joined(kernels: &[Keyed<'_>]) -> String {
    let named = |&(key, source): &Keyed<'_>| {
        let source = format!("#undef fused\n#define fused {}\n#line 1\n{source}\n", name(key));
        if kernels.len() == 1 { source } else { format!("namespace of_{key:x} {{\n{source}}}\n") }
    };
    kernels.iter().map(named).collect()
}

#[test]
fn short_kernels_share_programs_however_many_threads_there_are() {
    let long = " ".repeat(BUNDLED_BYTES + 1);
    let kernels = Vec::from_iter((0..25).map(|key| (key, if key == 7 { &*long } else { "short" })));
    let sizes = |threads| Vec::from_iter(bundles(kernels.clone(), threads).iter().map(Vec::len));
    assert_eq!((sizes(2), sizes(64)), (vec![1, 6, 6, 6, 6], vec![1, 4, 4, 4, 4, 4, 4]));
}
