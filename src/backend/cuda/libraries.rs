//! Opens NVIDIA's libraries, each in a version that the driver can run.

use super::{
    api::{Cublas, CublasLt, Cudnn, Cufft, Cusolver, Nccl, Nvrtc},
    driver::{Failure, check},
    search::Search,
};
use cudarc::driver::sys::{self, CUresult};
use libloading::Library;
use std::{
    path::{Path, PathBuf},
    sync::LazyLock,
};

const OLDEST_DRIVER: i32 = 12040;
const CUDNN_MAJOR: i32 = 9;
/// What cuDNN opens by name once it has work, each after those that it needs.
const CUDNN_PARTS: [&str; 6] =
    ["ops", "cnn", "heuristic", "engines_precompiled", "engines_runtime_compiled", "engines_tensor_ir"];

/// The major versions of CUDA that the driver runs, the newest first. Compiling needs no driver.
static MAJORS: LazyLock<&[i32]> =
    LazyLock::new(|| if require_driver().is_ok_and(|driver| driver < 13000) { &[12] } else { &[13, 12] });

pub(super) static NVRTC: LazyLock<Option<Nvrtc>> = LazyLock::new(|| Nvrtc::bind(open_nvrtc(&MAJORS)?));
pub(super) static CUBLAS_LT: LazyLock<Option<CublasLt>> =
    LazyLock::new(|| CublasLt::bind(open("cublasLt", &MAJORS)?.0));
pub(super) static NCCL: LazyLock<Option<Nccl>> = LazyLock::new(|| Nccl::bind(open("nccl", &[2])?.0));

/// Its version is one behind CUDA's, as is cuSOLVER's.
pub(super) static CUFFT: LazyLock<Option<Cufft>> =
    LazyLock::new(|| MAJORS.iter().find_map(|major| Cufft::bind(open("cufft", &[major - 1])?.0)));

/// Or how to get them.
pub(super) static SOLVERS: LazyLock<Result<(Cusolver, Cublas), String>> = LazyLock::new(|| {
    let found = MAJORS.iter().find_map(|&major| {
        // cuSOLVER asks for these by name, and pip puts each in a folder of its own for CUDA 12.
        std::mem::forget((open("cublasLt", &[major]), open("nvJitLink", &[major])));
        let blas = Cublas::bind(open("cublas", &[major])?.0)?;
        std::mem::forget(open("cusparse", &[12]));
        Some((Cusolver::bind(open("cusolver", &[major - 1])?.0)?, blas))
    });
    let end = if MAJORS[0] == 12 { "-cu12" } else { "" };
    found.ok_or_else(|| {
        format!(
            "matrix decompositions need cuSOLVER, which was not found. Install the CUDA toolkit, or run `pip install \
             nvidia-cusolver{end}` and set OXYFUSE_CUDA_LIBS to pip's `nvidia` folder, or move the matrices with `.to(Device::Cpu)`"
        )
    })
});

/// With its file.
pub(super) static CUDNN: LazyLock<Option<(Cudnn, PathBuf)>> = LazyLock::new(|| {
    let (library, file) = open("cudnn", &[CUDNN_MAJOR])?;
    // Its first call needs this part, and aborts the process without it.
    keep(&cudnn_part(&file, "graph"))?;
    Some((Cudnn::bind(library).filter(|cudnn| MAJORS.contains(&built_for(cudnn)))?, file))
});

fn has_driver() -> bool {
    // SAFETY: this only opens the driver's library.
    unsafe { sys::is_culib_present() }
}

/// Whether there is a GPU, usable or not.
pub(crate) fn has_gpu() -> bool {
    // SAFETY: the driver's library is there.
    has_driver()
        && !matches!(unsafe { sys::cuInit(0) }, CUresult::CUDA_ERROR_NO_DEVICE | CUresult::CUDA_ERROR_STUB_LIBRARY)
}

/// The newest CUDA that the driver supports, as 1000 · major + 10 · minor.
pub(super) fn require_driver() -> Result<i32, Failure> {
    if !has_driver() {
        return Err(Failure(
            "no NVIDIA driver was found. Install it from your distribution or from nvidia.com/drivers".into(),
        ));
    }
    let mut version = 0;
    // SAFETY: the library is there, and the pointer is to a live integer.
    check("cuDriverGetVersion", unsafe { sys::cuDriverGetVersion(&mut version) })?;
    if version < OLDEST_DRIVER {
        let (major, minor) = (version / 1000, version % 1000 / 10);
        return Err(Failure(format!(
            "the NVIDIA driver supports CUDA {major}.{minor}. Update it to one for 12.4 or later"
        )));
    }
    Ok(version)
}

pub(super) fn require_toolkit() -> Result<(), Failure> {
    let major = MAJORS[0];
    let problem = match nvrtc_version() {
        None => format!("NVRTC for CUDA {major}, which compiles the kernels, was not found"),
        // Before 12.1 a kernel's parameters hold only 4 KiB.
        Some((12, 0)) => "NVRTC 12.0 is older than 12.1".to_owned(),
        Some(_) if CUBLAS_LT.is_none() => format!("cuBLASLt for CUDA {major} was not found"),
        Some(_) => return Ok(()),
    };
    let end = if major == 12 { "-cu12" } else { "" };
    Err(Failure(format!(
        "{problem}. Install the CUDA {major} toolkit, or run `pip install nvidia-cuda-nvrtc{end} nvidia-cublas{end}` and \
         set OXYFUSE_CUDA_LIBS to pip's `nvidia` folder"
    )))
}

pub(super) fn nvrtc_version() -> Option<(i32, i32)> {
    let (mut major, mut minor) = (0, 0);
    // SAFETY: the pointers are to live integers.
    unsafe { (NVRTC.as_ref()?.nvrtcVersion)(&mut major, &mut minor) }.result().ok().map(|()| (major, minor))
}

/// Opens what cuDNN will ask the system for by name, so that it gets these copies. They are large, so this waits until
/// cuDNN has work.
pub(super) fn open_cudnn_needs() {
    let Some((cudnn, file)) = CUDNN.as_ref().filter(|(_, file)| file.parent() != Some(Path::new(""))) else { return };
    let major = [built_for(cudnn)];
    std::mem::forget((open_nvrtc(&major), open("cublasLt", &major)));
    for part in CUDNN_PARTS {
        keep(&cudnn_part(file, part));
    }
}

/// The major version of its CUDA.
fn built_for(cudnn: &Cudnn) -> i32 {
    // SAFETY: it takes nothing.
    unsafe { (cudnn.cudnnGetCudartVersion)() as i32 / 1000 }
}

fn cudnn_part(cudnn: &Path, part: &str) -> PathBuf {
    cudnn.with_file_name(Search::new().name(&format!("cudnn_{part}"), CUDNN_MAJOR))
}

/// NVRTC opens its built-ins by name, and does not look beside itself.
fn open_nvrtc(majors: &[i32]) -> Option<Library> {
    let (library, file) = open("nvrtc", majors)?;
    for builtins in majors.iter().flat_map(|&major| Search::new().beside(&file, "nvrtc-builtins", major)) {
        keep(&builtins);
    }
    Some(library)
}

fn open(library: &str, majors: &[i32]) -> Option<(Library, PathBuf)> {
    Search::new().files(library, majors).into_iter().find_map(|file| Some((load(&file)?, file)))
}

/// Opens a file for good. A later request for its bare name then gets it.
fn keep(file: &Path) -> Option<()> {
    load(file).map(std::mem::forget)
}

fn load(file: &Path) -> Option<Library> {
    // SAFETY: the file has the name of one of NVIDIA's libraries, in a folder that is meant to hold them.
    unsafe { Library::new(file) }.ok()
}
