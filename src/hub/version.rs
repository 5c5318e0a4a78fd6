//! What the server says that a file is.

use ring::digest::{Context, SHA1_FOR_LEGACY_USE_ONLY, SHA256};
use std::{
    fs::File,
    io::{self, BufRead, BufReader, Seek},
};

pub(super) struct Version {
    pub commit: String,
    /// SHA-256 for a large file, and Git's name for a small one.
    pub hash: String,
    pub size: Option<u64>,
}

pub(super) fn is_hash(text: &str) -> bool {
    matches!(text.len(), 40 | 64) && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}

impl Version {
    /// How the file differs, if it does.
    pub fn mismatch(&self, mut file: &File) -> io::Result<Option<String>> {
        let len = file.metadata()?.len();
        if let Some(size) = self.size.filter(|&size| size != len) {
            return Ok(Some(format!("its size is not the {size} bytes that the server gave")));
        }
        let is_git = self.hash.len() == 40;
        let mut context = Context::new(if is_git { &SHA1_FOR_LEGACY_USE_ONLY } else { &SHA256 });
        if is_git {
            context.update(format!("blob {len}\0").as_bytes());
        }
        file.rewind()?;
        let mut reader = BufReader::with_capacity(1 << 20, file);
        while let chunk @ [_, ..] = reader.fill_buf()? {
            context.update(chunk);
            let read = chunk.len();
            reader.consume(read);
        }
        let hash: String = context.finish().as_ref().iter().map(|byte| format!("{byte:02x}")).collect();
        let differs = !hash.eq_ignore_ascii_case(&self.hash);
        Ok(differs.then(|| format!("its hash is {hash}, and not the {} that the server gave", self.hash)))
    }
}
