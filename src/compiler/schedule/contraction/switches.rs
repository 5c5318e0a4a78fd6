//! `SUITE_TILE=m,n,k,down,across,stages,run,lanes`, for timing one tile against another.

pub(super) fn switches() -> Option<Vec<usize>> {
    let text = std::env::var("SUITE_TILE").ok().filter(|_| cfg!(feature = "test-switches"))?;
    text.split(',').map(|number| number.parse().ok()).collect()
}
