//! Running the calling test again, in a child that can be limited or killed.

use std::{
    path::{Path, PathBuf},
    process::Command,
};

const FOLDER: &str = "SUITE_CHILD_FOLDER";
/// Half a gibibyte of address space, the program itself included.
pub const LITTLE_MEMORY: &str = "ulimit -v 524288";

/// In the child, the folder that it was given.
pub fn child_folder() -> Option<PathBuf> {
    std::env::var_os(FOLDER).map(PathBuf::from)
}

/// `limits` is a line for the shell, which then becomes the child.
pub fn child(limits: &str, folder: &Path) -> Command {
    let mut command = Command::new("sh");
    command.arg("-c").arg(format!("ulimit -c 0 && {limits} && exec \"$@\"")).arg("sh");
    command.arg(std::env::current_exe().unwrap()).args(["--nocapture", "--exact"]);
    command.arg(std::thread::current().name().unwrap()).env(FOLDER, folder).env("OXYFUSE_DEVICE", "cpu");
    // Each thread's stack and arena take address space, so a limit would otherwise depend on the number of cores.
    command.env("RAYON_NUM_THREADS", "1").env("MALLOC_ARENA_MAX", "1");
    command
}

/// What the child printed, as an error unless it passed.
pub fn outcome(child: &mut Command) -> Result<String, String> {
    let output = child.output().unwrap();
    let report = String::from_utf8_lossy(&output.stdout) + String::from_utf8_lossy(&output.stderr);
    match output.status.success() && report.contains("1 passed") {
        true => Ok(report.into_owned()),
        false => Err(format!("{report}{}", output.status)),
    }
}

/// Runs `prepare` here and then `body` under the limits, both on one new folder.
pub fn limited(limits: &str, prepare: impl FnOnce(&Path), body: impl FnOnce(&Path)) {
    if let Some(folder) = child_folder() {
        return body(&folder);
    }
    let folder = tempfile::tempdir().unwrap();
    prepare(folder.path());
    outcome(&mut child(limits, folder.path())).unwrap_or_else(|report| panic!("{report}"));
}
