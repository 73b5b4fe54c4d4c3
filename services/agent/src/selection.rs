//! How clients are dealt out to endpoints. Every machine of a group must come to the same answers.

use crate::config::{Endpoint, Target, octets};

/// The same on every machine and in every release, which the standard hasher does not promise.
pub fn stable_hash(bytes: impl IntoIterator<Item = u8>) -> u64 {
    mix(bytes
        .into_iter()
        .fold(0xcbf2_9ce4_8422_2325, |hash, byte| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3)))
}

/// 2^64 divided by the golden ratio. Its multiples fill a range more evenly than any other number's.
pub const GOLDEN: u64 = 0x9e37_79b9_7f4a_7c15;

/// SplitMix64's last step.
fn mix(mut value: u64) -> u64 {
    value = (value ^ (value >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    value = (value ^ (value >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    value ^ (value >> 31)
}

/// How many slots a listener with client affinity has. Clients are dealt anew when this changes, so it rarely does.
pub fn affinity_slots(endpoints: usize) -> usize {
    match endpoints {
        ..=32 => 512,
        33..=512 => 4096,
        _ => 16384,
    }
}

/// Gives each slot to an endpoint, in proportion to weight, such that a slot changes hands only when
/// its endpoint leaves or a new one wins it. Empty if no endpoint has any weight.
///
/// This is weighted rendezvous hashing without its cost of slots times endpoints: each endpoint throws its
/// own fixed series of darts, at a rate set by its weight, and a slot goes to the first dart that hits it.
pub fn deal(endpoints: &[Endpoint], slots: usize) -> Vec<Target> {
    let total: u32 = endpoints.iter().map(|endpoint| endpoint.weight).sum();
    if total == 0 {
        return Vec::new();
    }
    let mut horizon = 12.0 * slots as f64 / f64::from(total);
    loop {
        let mut first: Vec<Option<(f64, Target)>> = vec![None; slots];
        for &Endpoint { target, weight } in endpoints.iter().filter(|endpoint| endpoint.weight > 0) {
            let mut seed =
                stable_hash(octets(target.address.ip()).into_iter().chain(target.address.port().to_be_bytes()));
            let mut time = 0.0;
            loop {
                seed = seed.wrapping_add(GOLDEN);
                let dart = mix(seed);
                time -= ((f64::from(dart as u32) + 0.5) / 2f64.powi(32)).ln() / f64::from(weight);
                if time > horizon {
                    break;
                }
                let slot = &mut first[(dart >> 32) as usize % slots];
                if slot.is_none_or(|(earliest, _)| time < earliest) {
                    *slot = Some((time, target));
                }
            }
        }
        match first.into_iter().map(|slot| slot.map(|(_, target)| target)).collect() {
            Some(dealt) => return dealt,
            None => horizon *= 2.0,
        }
    }
}

#[cfg(test)]
pub mod tests {
    use super::*;
    use crate::config::Tag;

    pub fn endpoint(number: u16, weight: u32) -> Endpoint {
        let [high, low] = number.to_be_bytes();
        Endpoint { target: Target { address: ([10, 1, high, low], 80).into(), network: Tag::DEFAULT }, weight }
    }

    #[test]
    fn slots_follow_the_weights() {
        let endpoints = [endpoint(1, 3), endpoint(2, 1), endpoint(3, 0)];
        let dealt = deal(&endpoints, 4096);
        let held = endpoints.map(|endpoint| dealt.iter().filter(|target| **target == endpoint.target).count());
        assert!(held[0].abs_diff(3072) < 120 && held[2] == 0, "{held:?}");
        assert!(deal(&endpoints[2..], 512).is_empty());
    }

    #[test]
    fn only_the_slots_of_an_endpoint_that_leaves_change_hands() {
        let endpoints: Vec<_> = (1..40).map(|number| endpoint(number, u32::from(number % 5) + 1)).collect();
        let before = deal(&endpoints, 512);
        for gone in &endpoints {
            let rest: Vec<_> = endpoints.iter().rev().filter(|it| *it != gone).copied().collect();
            for (before, after) in before.iter().zip(deal(&rest, 512)) {
                assert_eq!(*before == gone.target, *before != after);
            }
        }
    }
}
