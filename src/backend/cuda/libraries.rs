//! Finds NVIDIA's libraries. cudarc panics on a missing one, so each is looked for before its first use.

use super::driver::{Failure, check};
use cudarc::{cublaslt, cudnn, driver, nvrtc};
use libloading::Library;
use std::{
    env, fs,
    path::{Path, PathBuf},
    sync::OnceLock,
};

const OLDEST_DRIVER: i32 = 12040;

/// How each library's file name begins, in an order in which each one's needs are already loaded.
const FILES: [&str; 5] = match cfg!(windows) {
    true => ["nvrtc-builtins64_", "nvrtc64_", "cublasLt64_", "cublas64_", "cudnn64_"],
    false => ["libnvrtc-builtins.so.", "libnvrtc.so.", "libcublasLt.so.", "libcublas.so.", "libcudnn.so."],
};

/// The newest CUDA that the driver supports, as 1000 · major + 10 · minor.
pub(super) fn require_driver() -> Result<i32, Failure> {
    // SAFETY: this only opens the driver's library.
    if !unsafe { driver::sys::is_culib_present() } {
        return Err(Failure(
            "no NVIDIA driver was found. Install it from your distribution or from nvidia.com/drivers".into(),
        ));
    }
    let mut version = 0;
    // SAFETY: the library is there, and the pointer is to a live integer.
    check("cuDriverGetVersion", unsafe { driver::sys::cuDriverGetVersion(&mut version) })?;
    if version < OLDEST_DRIVER {
        let (major, minor) = (version / 1000, version % 1000 / 10);
        return Err(Failure(format!(
            "the NVIDIA driver supports CUDA {major}.{minor}. Update it to one for 12.4 or later"
        )));
    }
    Ok(version)
}

pub(super) fn require_toolkit(driver: i32) -> Result<(), Failure> {
    let major = (driver / 1000).min(13);
    let how = |package: &str| {
        let package = if major == 12 { format!("{package}-cu12") } else { package.to_owned() };
        format!(
            "Install the CUDA {major} toolkit, or run `pip install {package}` and set OXYFUSE_CUDA_LIBS to pip's `nvidia` folder"
        )
    };
    let Some((found, minor)) = nvrtc_version() else {
        return Err(Failure(format!("NVRTC, which compiles the kernels, was not found. {}", how("nvidia-cuda-nvrtc"))));
    };
    // Before 12.1 a kernel's parameters hold only 4 KiB.
    if (found, minor) < (12, 1) {
        return Err(Failure(format!("NVRTC {found}.{minor} is older than 12.1. {}", how("nvidia-cuda-nvrtc"))));
    }
    if found > driver / 1000 {
        return Err(Failure(format!(
            "NVRTC is from CUDA {found}, which the driver is too old for. {}",
            how("nvidia-cuda-nvrtc")
        )));
    }
    // SAFETY: this only opens NVIDIA's library.
    if !unsafe { cublaslt::sys::is_culib_present() } {
        return Err(Failure(format!("cuBLASLt was not found. {}", how("nvidia-cublas"))));
    }
    Ok(())
}

pub(super) fn nvrtc_version() -> Option<(i32, i32)> {
    preload();
    let (mut major, mut minor) = (0, 0);
    // SAFETY: the second call is made only if the library is there, and its pointers are to live integers.
    let found =
        unsafe { nvrtc::sys::is_culib_present() && nvrtc::sys::nvrtcVersion(&mut major, &mut minor).result().is_ok() };
    found.then_some((major, minor))
}

pub(super) fn cudnn_version() -> Option<usize> {
    // cuDNN's first call loads this part of it, and aborts the process if that is missing.
    let part = if cfg!(windows) { "cudnn_graph64_9.dll" } else { "libcudnn_graph.so.9" };
    let has_part = || open_first(&[preload(), &[part.into()]].concat(), part).is_some();
    // SAFETY: the second call is made only if the library is there.
    unsafe { (has_part() && cudnn::sys::is_culib_present()).then(|| cudnn::sys::cudnnGetVersion()) }
}

/// cudarc opens libraries by bare name, which also matches one that was opened earlier by its path. Gives the files
/// that it chose among.
fn preload() -> &'static [PathBuf] {
    static SEARCHED: OnceLock<Vec<PathBuf>> = OnceLock::new();
    SEARCHED.get_or_init(|| {
        let mut roots = chosen_roots();
        // SAFETY: this only opens NVIDIA's library.
        if !unsafe { nvrtc::sys::is_culib_present() } {
            roots.extend(["CUDA_HOME", "CUDA_PATH"].into_iter().filter_map(env::var_os).map(PathBuf::from));
            roots.push("/usr/local/cuda".into());
        }
        let files = files_under(&roots);
        FILES.into_iter().for_each(|start| std::mem::forget(open_first(&files, start)));
        files
    })
}

pub(super) fn open_nccl() -> Option<Library> {
    const NAME: &str = "libnccl.so.2";
    open_first(&[files_under(&chosen_roots()), vec![NAME.into()]].concat(), NAME)
}

fn chosen_roots() -> Vec<PathBuf> {
    let roots = env::var_os("OXYFUSE_CUDA_LIBS").unwrap_or_default();
    env::split_paths(&roots).filter(|root| !root.as_os_str().is_empty()).collect()
}

fn files_under(roots: &[PathBuf]) -> Vec<PathBuf> {
    roots.iter().flat_map(|root| library_folders(root)).flat_map(|folder| entries(&folder)).collect()
}

fn open_first(files: &[PathBuf], start: &str) -> Option<Library> {
    let name = |file: &PathBuf| file.file_name().unwrap_or_default().to_string_lossy().into_owned();
    let mut matches = files.iter().filter(|file| name(file).starts_with(start) && !name(file).contains(".alt."));
    // SAFETY: the file has the name of one of NVIDIA's libraries, in a folder that is meant to hold them.
    matches.find_map(|file| unsafe { Library::new(file) }.ok())
}

/// The folder itself, and where a toolkit or pip keeps libraries under it.
fn library_folders(root: &Path) -> Vec<PathBuf> {
    let packages = [root.to_owned()].into_iter().chain(entries(root));
    let inside = packages.flat_map(|package| ["lib64", "lib", "bin"].map(|name| package.join(name)));
    [root.to_owned()].into_iter().chain(inside).collect()
}

fn entries(folder: &Path) -> Vec<PathBuf> {
    let mut entries: Vec<PathBuf> =
        fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path()).collect();
    entries.sort();
    entries
}
