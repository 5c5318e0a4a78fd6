//! Text as any system saved it.

/// Decodes UTF-8, or the UTF-16 that a byte-order mark names, and gives it Unix line ends. Other bytes give nothing.
pub fn plain(bytes: &[u8]) -> Option<String> {
    let (text, encoding, is_malformed) = encoding_rs::UTF_8.decode(bytes);
    (encoding != encoding_rs::UTF_8 || !is_malformed).then(|| text.replace("\r\n", "\n").replace('\r', "\n"))
}
