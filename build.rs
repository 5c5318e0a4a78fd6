//! Embeds the hand-written kernel sources, each with the hash that stands for it in the kernel cache's keys.

use std::{env, fmt::Write, fs, io, path::Path};

fn main() -> io::Result<()> {
    println!("cargo::rerun-if-changed=kernels-cuda");
    let mut paths = fs::read_dir("kernels-cuda")?.map(|entry| Ok(entry?.path())).collect::<io::Result<Vec<_>>>()?;
    paths.retain(|path| path.extension().is_some_and(|extension| extension == "cu"));
    paths.sort();

    let mut constants = String::new();
    for path in paths {
        let name = path.file_stem().unwrap_or_default().to_string_lossy().to_uppercase();
        let text = fs::read_to_string(&path)?;
        let hash = xxhash_rust::xxh3::xxh3_64(text.as_bytes());
        writeln!(constants, "pub(super) const {name}: Embedded = Embedded {{ text: {text:?}, hash: {hash} }};")
            .map_err(io::Error::other)?;
    }
    let folder = env::var_os("OUT_DIR").ok_or_else(|| io::Error::other("cargo did not set OUT_DIR"))?;
    fs::write(Path::new(&folder).join("kernels_cuda.rs"), constants)
}
