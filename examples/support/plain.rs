//! Text as any system saved it.

/// Without a byte-order mark, and with Unix line ends.
pub fn plain(text: &str) -> String {
    text.trim_start_matches('\u{feff}').replace("\r\n", "\n").replace('\r', "\n")
}
