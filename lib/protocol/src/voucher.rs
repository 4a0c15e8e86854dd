//! Signs and checks vouchers. In a voucher the broker states that a wrapper's key belongs to a container.

use prost::Message;

use crate::limits::MAX_CLOCK_SKEW;
use crate::signed::Purpose;
use crate::wire::{Signed, Voucher};
use crate::{PublicKey, Reason, Refusal, SecretKey};

pub fn sign(voucher: &Voucher, cluster_key: &SecretKey) -> Signed {
    Signed::new(purpose_of(voucher), voucher, cluster_key)
}

/// A Port that does not know a node's voucher would take it for its pod's, if the two were signed alike.
fn purpose_of(voucher: &Voucher) -> Purpose {
    if voucher.node.is_empty() {
        Purpose::Voucher
    } else {
        Purpose::NodeVoucher
    }
}

/// A voucher whose signature is still to be checked.
pub struct Unverified<'a> {
    signed: &'a Signed,
    voucher: Voucher,
}

impl<'a> Unverified<'a> {
    pub fn read(signed: Option<&'a Signed>) -> Result<Self, Refusal> {
        let signed = signed.ok_or_else(|| invalid("the request has no voucher"))?;
        let voucher = Voucher::decode(signed.payload.as_slice())
            .map_err(|_| invalid("the voucher is unreadable"))?;
        Ok(Self { signed, voucher })
    }

    /// The cluster whose key should have signed it.
    pub fn claimed_cluster(&self) -> &str {
        &self.voucher.cluster
    }

    pub fn verify(self, cluster_key: &PublicKey) -> Result<Voucher, Refusal> {
        if !self
            .signed
            .is_signed_by(purpose_of(&self.voucher), cluster_key)
        {
            return Err(invalid(
                "the voucher is not signed by the cluster that it names",
            ));
        }
        Ok(self.voucher)
    }
}

/// Checks that a verified voucher is shown by the key that it names, while it is valid.
pub fn check_use(voucher: &Voucher, peer: &PublicKey, now: i64) -> Result<(), Refusal> {
    if voucher.wrapper_key != peer.to_vec() {
        return Err(invalid("the voucher was issued to another key"));
    }
    check_time(voucher, now)
}

fn check_time(voucher: &Voucher, now: i64) -> Result<(), Refusal> {
    let max_skew = MAX_CLOCK_SKEW.as_secs().cast_signed();
    let refuse = |message: String| {
        let next_step = format!("Set both clocks by NTP. They may differ by {max_skew} s.");
        Reason::ClockSkew.refuse(message, next_step)
    };
    let seconds_ahead = voucher.issued_at.saturating_sub(now);
    if seconds_ahead > max_skew {
        return Err(refuse(format!(
            "the cluster's clock is {seconds_ahead} s ahead of the Port's"
        )));
    }
    let seconds_since_expiry = now.saturating_sub(voucher.expires_at);
    if seconds_since_expiry > max_skew {
        let seconds_behind = seconds_ahead.unsigned_abs();
        return Err(refuse(format!(
            "the voucher has expired, or the cluster's clock is {seconds_behind} s behind the Port's"
        )));
    }
    Ok(())
}

fn invalid(message: &str) -> Refusal {
    Reason::VoucherInvalid.refuse(
        message,
        "Fetch secrets with cloudtaser-wrapper, through the cluster's broker.",
    )
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn voucher(wrapper: &PublicKey) -> Voucher {
        Voucher {
            wrapper_key: wrapper.to_vec(),
            issued_at: 1000,
            expires_at: 1120,
            ..Voucher::default()
        }
    }

    #[test]
    fn skew_is_allowed_up_to_a_minute_and_named_past_it() {
        let wrapper = SecretKey::generate().public();
        let at =
            |now| check_use(&voucher(&wrapper), &wrapper, now).map_err(|refusal| refusal.message);
        assert_eq!((at(940), at(1180)), (Ok(()), Ok(())));
        assert!(at(939).unwrap_err().contains("61 s ahead"));
        assert!(at(1600).unwrap_err().contains("600 s behind"));
        assert!(at(i64::MIN).is_err() && at(i64::MAX).is_err());
    }

    #[test]
    fn a_signature_for_another_purpose_does_not_count() {
        let cluster = SecretKey::generate();
        let signed = Signed::new(Purpose::Binding, &voucher(&cluster.public()), &cluster);
        assert!(
            Unverified::read(Some(&signed))
                .unwrap()
                .verify(&cluster.public())
                .is_err()
        );
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn any_changed_bit_breaks_it(byte: prop::sample::Index, bit in 0..8u8) {
            let cluster = SecretKey::generate();
            let opens = |signed: &Signed| Unverified::read(Some(signed)).and_then(|read| read.verify(&cluster.public()));
            let mut signed = sign(&voucher(&cluster.public()), &cluster);
            prop_assert!(opens(&signed).is_ok());
            *byte.get_mut(&mut signed.payload) ^= 1 << bit;
            prop_assert!(opens(&signed).is_err());
        }
    }
}
