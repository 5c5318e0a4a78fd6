//! Compiles kernels to cubins, which are cached in memory and on disk by all that went into them.

use super::{
    api::Nvrtc,
    driver::{Context, Failure, Function, Outcome},
    libraries::{self, NVRTC},
};
use cudarc::nvrtc::{result::NvrtcError, sys::nvrtcResult};
use lru::LruCache;
use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use std::{
    env,
    ffi::{CStr, CString, c_char},
    fs,
    io::Write,
    num::NonZero,
    path::{Path, PathBuf},
    ptr::{null, null_mut},
    sync::{
        Arc, Once,
        atomic::{AtomicU64, AtomicUsize, Ordering},
    },
    thread,
};
use xxhash_rust::xxh3::{xxh3_64, xxh3_128};

/// A file of `kernels-cuda`.
pub(super) struct Embedded {
    pub text: &'static str,
    hash: u64,
}

include!(concat!(env!("OUT_DIR"), "/kernels_cuda.rs"));

/// Without contraction, a value has the same bits in every kernel that redoes it, so it equals its own maximum.
const OPTIONS: [&CStr; 2] = [c"--fmad=false", c"--std=c++17"];
const LOADED_KERNELS: NonZero<usize> = NonZero::new(4096).unwrap();
const CACHED_FILES: usize = 16384;

pub(super) struct Kernels {
    context: &'static Context,
    /// All but the source that a cubin depends on.
    recipe: String,
    folder: Option<PathBuf>,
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
    let options: Vec<_> = OPTIONS.into_iter().chain([&*target]).map(CStr::as_ptr).collect();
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
        let cubin = compiled.and_then(|()| output(api.nvrtcGetCUBINSize, api.nvrtcGetCUBIN)).map_err(|error| {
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
        let chosen = env::var_os("OXYFUSE_CACHE").filter(|folder| !folder.is_empty()).map(PathBuf::from);
        let folder = chosen.or_else(|| Some(dirs::cache_dir()?.join("oxyfuse"))).map(|folder| folder.join("cubins"));
        let recipe = format!("{version:?} {architecture} {OPTIONS:?} {}\n", PRELUDE.hash);
        Ok(Kernels {
            context,
            recipe,
            folder,
            loaded: Mutex::new(LruCache::new(LOADED_KERNELS)),
            compiled: AtomicU64::new(0),
        })
    }

    pub fn compiled(&self) -> u64 {
        self.compiled.load(Ordering::Relaxed)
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
        let missing: Vec<(u128, &str)> = missing.into_iter().collect();

        let (next, cubins) = (AtomicUsize::new(0), Mutex::new(Vec::new()));
        let work = || {
            while let Some(&(key, source)) = missing.get(next.fetch_add(1, Ordering::Relaxed)) {
                let cubin = self.cubin(key, source);
                cubins.lock().push((key, cubin));
            }
        };
        // Threads of its own: rayon's may all be waiting for this device.
        let result = thread::scope(|scope| {
            for _ in 0..missing.len().min(rayon::current_num_threads()) {
                let _ = thread::Builder::new().stack_size(16 << 20).spawn_scoped(scope, work);
            }
            meanwhile()
        });
        work();
        for (key, cubin) in cubins.into_inner() {
            let function = Arc::new(Function::load(self.context, &cubin?, c"fused")?);
            self.loaded.lock().put(key, function.clone());
            found.insert(key, function);
        }
        Ok((keys.iter().map(|key| found[key].clone()).collect(), result))
    }

    /// A file is the cubin and its checksum. One that is damaged, or cannot be written, only costs a compile.
    fn cubin(&self, key: u128, source: &str) -> Outcome<Vec<u8>> {
        let path = self.folder.as_ref().map(|folder| folder.join(format!("{key:032x}.cubin")));
        if let Some(file) = path.as_ref().and_then(|path| fs::read(path).ok())
            && let Some((cubin, checksum)) = file.split_last_chunk()
            && xxh3_64(cubin) == u64::from_le_bytes(*checksum)
        {
            return Ok(cubin.to_vec());
        }
        let cubin = compile(source, self.context.architecture)?;
        self.compiled.fetch_add(1, Ordering::Relaxed);
        if let Some((folder, path)) = self.folder.as_ref().zip(path) {
            let _ = write(folder, &path, &[&cubin[..], &xxh3_64(&cubin).to_le_bytes()].concat());
        }
        Ok(cubin)
    }
}

fn write(folder: &Path, path: &Path, bytes: &[u8]) -> std::io::Result<()> {
    static PRUNED: Once = Once::new();
    fs::create_dir_all(folder)?;
    PRUNED.call_once(|| prune(folder));
    let mut file = tempfile::NamedTempFile::new_in(folder)?;
    file.write_all(bytes)?;
    file.persist(path).map(drop).map_err(|failure| failure.error)
}

/// Removes the older half of a cache that is past its limit.
fn prune(folder: &Path) {
    let files = fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path());
    let mut files: Vec<PathBuf> =
        files.filter(|path| path.extension().is_some_and(|extension| extension == "cubin")).collect();
    if files.len() > CACHED_FILES {
        files.sort_by_cached_key(|path| fs::metadata(path).and_then(|metadata| metadata.modified()).ok());
        files[..files.len() - CACHED_FILES / 2].iter().for_each(|path| drop(fs::remove_file(path)));
    }
}
