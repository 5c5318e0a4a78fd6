//! Where NVIDIA's libraries may be, and what they are called, on Linux and on Windows.

use std::{
    env, fs,
    path::{Path, PathBuf},
};

/// Where a toolkit or one of pip's packages keeps its libraries.
const FOLDERS: [&str; 5] = ["lib64", "lib", "bin", "bin/x64", "bin/x86_64"];

pub(super) struct Search {
    is_windows: bool,
    /// These come before the system's libraries, and `toolkits` after them.
    chosen: Vec<PathBuf>,
    toolkits: Vec<PathBuf>,
}

impl Search {
    pub fn new() -> Search {
        let chosen = env::var_os("OXYFUSE_CUDA_LIBS").unwrap_or_default();
        let toolkits = ["CUDA_HOME", "CUDA_PATH"].into_iter().filter_map(env::var_os).chain(["/usr/local/cuda".into()]);
        Search {
            is_windows: cfg!(windows),
            chosen: env::split_paths(&chosen).filter(|root| !root.as_os_str().is_empty()).collect(),
            toolkits: toolkits.filter(|root| !root.is_empty()).map(PathBuf::from).collect(),
        }
    }

    /// The files of a library in any of these major versions, the best first. A bare name is for the system to find.
    pub fn files(&self, library: &str, majors: &[i32]) -> Vec<PathBuf> {
        let names = || majors.iter().map(|&major| self.name(library, major));
        let under = |root: &PathBuf| -> Vec<PathBuf> {
            let packages = [root.clone()].into_iter().chain(entries(root));
            let inside = packages.flat_map(|package| FOLDERS.map(|folder| package.join(folder)));
            let folders: Vec<PathBuf> = [root.clone()].into_iter().chain(inside).collect();
            let files = names().flat_map(|name| folders.iter().map(move |folder| folder.join(&name)));
            files.filter(|file| file.is_file()).collect()
        };
        let [chosen, toolkits] = [&self.chosen, &self.toolkits].map(|roots| roots.iter().flat_map(under));
        chosen.chain(names().map(PathBuf::from)).chain(toolkits).collect()
    }

    pub fn name(&self, library: &str, major: i32) -> String {
        match (self.is_windows, library) {
            (true, "nvrtc") => format!("nvrtc64_{major}0_0.dll"),
            (true, _) => format!("{library}64_{major}.dll"),
            (false, _) => format!("lib{library}.so.{major}"),
        }
    }

    /// The files beside this one of a library whose name holds its minor version too.
    pub fn beside(&self, file: &Path, library: &str, major: i32) -> Vec<PathBuf> {
        let name = self.name(library, major);
        let start = name.trim_end_matches(".dll");
        let mut files = file.parent().map(entries).unwrap_or_default();
        files.retain(|file| file.file_name().is_some_and(|name| name.to_string_lossy().starts_with(start)));
        files
    }
}

fn entries(folder: &Path) -> Vec<PathBuf> {
    let mut entries: Vec<PathBuf> =
        fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path()).collect();
    entries.sort();
    entries
}

#[cfg(test)]
mod tests {
    use super::*;

    /// As pip installs them, and one of a toolkit.
    const FILES: [&str; 13] = [
        "pip/cu13/bin/x86_64/cublasLt64_13.dll",
        "pip/cu13/bin/x86_64/nvrtc-builtins64_130.dll",
        "pip/cu13/bin/x86_64/nvrtc64_130_0.alt.dll",
        "pip/cu13/bin/x86_64/nvrtc64_130_0.dll",
        "pip/cuda_nvrtc/bin/nvrtc-builtins64_129.dll",
        "pip/cuda_nvrtc/bin/nvrtc64_120_0.dll",
        "pip/cudnn/bin/cudnn64_9.dll",
        "pip/cu13/lib/libnvrtc-builtins.alt.so.13.0",
        "pip/cu13/lib/libnvrtc-builtins.so.13.0",
        "pip/cu13/lib/libnvrtc.so.13",
        "pip/cuda_nvrtc/lib/libnvrtc.so.12",
        "pip/cudnn/lib/libcudnn.so.9",
        "toolkit/lib64/libnvrtc.so.13",
    ];

    fn installed(is_windows: bool) -> (tempfile::TempDir, Search) {
        let root = tempfile::tempdir().unwrap();
        for file in FILES.map(|file| root.path().join(file)) {
            fs::create_dir_all(file.parent().unwrap()).and_then(|()| fs::write(file, "")).unwrap();
        }
        let [chosen, toolkits] = ["pip", "toolkit"].map(|name| vec![root.path().join(name)]);
        (root, Search { is_windows, chosen, toolkits })
    }

    #[test]
    fn the_chosen_folders_come_first_and_only_the_given_versions_count() {
        let (root, search) = installed(false);
        let [new, old, toolkit] = [9, 10, 12].map(|at| root.path().join(FILES[at]));
        let [bare_new, bare_old] = ["libnvrtc.so.13", "libnvrtc.so.12"].map(PathBuf::from);
        assert_eq!(search.files("nvrtc", &[12]), [old.clone(), bare_old.clone()]);
        assert_eq!(search.beside(&new, "nvrtc-builtins", 13), [root.path().join(FILES[8])]);
        assert_eq!(search.files("nvrtc", &[13, 12]), [new, old, bare_new, bare_old, toolkit]);
    }

    #[test]
    fn the_wheels_for_windows_are_found() {
        let (root, search) = installed(true);
        let file = |at: usize| root.path().join(FILES[at]);
        for (library, major, at) in [("cublasLt", 13, 0), ("nvrtc", 13, 3), ("nvrtc", 12, 5), ("cudnn", 9, 6)] {
            assert_eq!(search.files(library, &[major])[0], file(at));
        }
        assert_eq!(search.beside(&file(3), "nvrtc-builtins", 13), [file(1)]);
        assert_eq!(search.beside(&file(5), "nvrtc-builtins", 12), [file(4)]);
    }
}
