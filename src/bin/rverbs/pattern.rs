//! The bytes that `--verify` sends and expects.
//!
//! A message starts with its serial number, and every later word depends on that number and on its own offset. Stale,
//! shifted, swapped and truncated data therefore all differ from what is expected.

use anyhow::{Result, bail};

/// The SplitMix64 finaliser: neighbouring inputs give unrelated outputs.
pub fn mix(n: u64) -> u64 {
    let n = n.wrapping_mul(0x9e37_79b9_7f4a_7c15);
    let n = (n ^ (n >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let n = (n ^ (n >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    n ^ (n >> 31)
}

fn words(serial: u64) -> impl Iterator<Item = [u8; 8]> {
    let key = mix(serial);
    std::iter::once(serial).chain((1..).map(move |index| mix(key ^ index))).map(u64::to_le_bytes)
}

/// Makes `message` the message with this serial number.
pub fn fill(message: &mut [u8], serial: u64) {
    let (whole, rest) = message.as_chunks_mut();
    let mut words = words(serial);
    whole.iter_mut().zip(&mut words).for_each(|(chunk, word)| *chunk = word);
    rest.iter_mut().zip(words.flatten()).for_each(|(byte, value)| *byte = value);
}

/// Checks every byte of `message`.
pub fn check(message: &[u8], serial: u64) -> Result<()> {
    let (whole, rest) = message.as_chunks();
    let mut expected = words(serial);
    if whole.iter().zip(&mut expected).all(|(chunk, word)| *chunk == word)
        && expected.flatten().zip(rest).all(|(value, byte)| value == *byte)
    {
        return Ok(());
    }
    let mut wrong = message.iter().zip(words(serial).flatten()).enumerate().filter(|(_, (found, sent))| *found != sent);
    let Some((offset, (found, sent))) = wrong.next() else { return Ok(()) };
    bail!(
        "verification failed: byte {offset} of a message is {found:#04x} and should be {sent:#04x} ({} of {} bytes are wrong)",
        1 + wrong.count(),
        message.len()
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    fn message(len: usize, serial: u64) -> Vec<u8> {
        let mut bytes = vec![0; len];
        fill(&mut bytes, serial);
        bytes
    }

    #[test]
    fn a_flipped_bit_is_found_at_every_offset_of_every_length() {
        for len in 1..40 {
            check(&message(len, 77), 77).unwrap();
            for offset in 0..len {
                let mut bytes = message(len, 77);
                bytes[offset] ^= 0x10;
                let error = check(&bytes, 77).unwrap_err().to_string();
                assert!(error.contains(&format!("byte {offset} of")) && error.contains("(1 of"), "{error}");
            }
        }
    }

    #[test]
    fn stale_and_swapped_data_are_found() {
        let mut stale_tail = message(64, 1);
        fill(&mut stale_tail[..32], 2);
        assert!(check(&stale_tail, 2).is_err());
        let mut swapped = message(64, 2);
        swapped[16..48].rotate_left(16);
        assert!(check(&swapped, 2).is_err());
    }
}
