//! Philox-4×32-10 (Salmon et al., 2011), the counter-based generator that every back end shares.

use super::super::simd::widest;

const BLOCKS: usize = 16;

/// The four words of each of `N` consecutive counters.
#[inline(always)]
fn blocks<const N: usize>(key: u64, first: u64) -> [[u32; N]; 4] {
    let mut words = [[0; N]; 4];
    words[0] = std::array::from_fn(|lane| (first + lane as u64) as u32);
    words[1] = std::array::from_fn(|lane| ((first + lane as u64) >> 32) as u32);
    let (mut low, mut high) = (key as u32, (key >> 32) as u32);
    for _ in 0..10 {
        let [a, b, c, d] = &mut words;
        for lane in 0..N {
            let (p, q) = (u64::from(a[lane]) * 0xD251_1F53, u64::from(c[lane]) * 0xCD9E_8D57);
            (a[lane], c[lane]) = ((q >> 32) as u32 ^ b[lane] ^ low, (p >> 32) as u32 ^ d[lane] ^ high);
            (b[lane], d[lane]) = (q as u32, p as u32);
        }
        (low, high) = (low.wrapping_add(0x9E37_79B9), high.wrapping_add(0xBB67_AE85));
    }
    words
}

/// The words at positions `first`, `first + step` and so on.
pub(in super::super) fn fill(into: &mut [i64], key: u64, first: i64, step: i64) {
    let word = |position: u64| blocks::<1>(key, position / 4)[position as usize % 4][0].into();
    let unaligned = if step == 1 && into.len() >= BLOCKS { (-first).rem_euclid(4) as usize } else { into.len() };
    let (head, body) = into.split_at_mut(unaligned);
    head.iter_mut().zip(0..).for_each(|(value, at)| *value = word((first + at * step) as u64));
    widest(
        #[inline(always)]
        || {
            for (chunk, counter) in body.chunks_mut(4 * BLOCKS).zip(((first as u64).div_ceil(4)..).step_by(BLOCKS)) {
                let words = blocks::<BLOCKS>(key, counter);
                chunk.iter_mut().enumerate().for_each(|(at, value)| *value = words[at % 4][at / 4].into());
            }
        },
    );
}

#[test]
fn the_first_block_is_the_published_one() {
    assert_eq!(blocks::<1>(0, 0), [[0x6627_e8d5], [0xe169_c58d], [0xbc57_ac4c], [0x9b00_dbd8]]);
}
