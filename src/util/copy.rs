//! Copying the bytes of a short message.

/// `copy_from_slice`, without a call of `memcpy` for the lengths that inline messages mostly have. The call would cost
/// as much as the copy, and make the caller save its registers.
#[inline(always)]
pub(crate) fn copy_short(to: &mut [u8], from: &[u8]) {
    match from.len() {
        len @ 32..=96 => {
            copy_at::<32>(to, from, 0);
            copy_at::<32>(to, from, len - 32);
            if len > 64 {
                copy_at::<32>(to, from, 32);
            }
        }
        len @ 16..32 => {
            copy_at::<16>(to, from, 0);
            copy_at::<16>(to, from, len - 16);
        }
        0 => {}
        _ => copy_any(to, from),
    }
}

/// Were this inlined, the compiler would merge it with the copies above.
#[cold]
#[inline(never)]
fn copy_any(to: &mut [u8], from: &[u8]) {
    to.copy_from_slice(from);
}

#[inline(always)]
fn copy_at<const N: usize>(to: &mut [u8], from: &[u8], at: usize) {
    if let (Some(to), Some(from)) = (to[at..].first_chunk_mut::<N>(), from[at..].first_chunk()) {
        *to = *from;
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn every_length_is_copied_whole() {
        let from = Vec::from_iter(1..=200);
        for len in 0..=from.len() {
            let mut to = vec![0; len];
            super::copy_short(&mut to, &from[..len]);
            assert_eq!(to, from[..len]);
        }
    }
}
