//! How a rank and the hub show each other that they hold the job's secret, without sending it.
//!
//! The hub sends a challenge. The rank answers with its own, and a proof over both. Only then does
//! the hub give its proof, so that a stranger who connects gets nothing to test guesses against.

use std::io::{self, Read, Write};

use commsat_runtime::{Error, Result};

use super::secret::{Proof, SECRET, Secret};

/// Each side signs its role too, so that no proof can be sent back to its author.
const RANK: &[u8] = b"commsat rank";
const HUB: &[u8] = b"commsat hub";

#[derive(Clone, Copy)]
pub(super) struct Challenge {
    /// The job's key, which is no secret.
    pub job: u128,
    /// The name under which rank 0 has left the secret, if it has.
    pub file: u128,
    pub nonce: u128,
}

/// A rank's number, its nonce and its proof.
pub(super) type Answer = [u8; 64];

impl Challenge {
    pub(super) fn write(&self, mut to: impl Write) -> io::Result<()> {
        to.write_all(self.words().as_flattened())
    }

    pub(super) fn read(mut from: impl Read) -> io::Result<Self> {
        let mut words = [[0; 16]; 3];
        from.read_exact(words.as_flattened_mut())?;
        let [job, file, nonce] = words.map(u128::from_le_bytes);
        Ok(Self { job, file, nonce })
    }

    pub(super) fn answer(&self, secret: &Secret, rank: usize, nonce: u128) -> Answer {
        let mut answer = [0; size_of::<Answer>()];
        let (claim, proof) = answer.split_at_mut(size_of::<Proof>());
        claim.copy_from_slice([rank as u128, nonce].map(u128::to_le_bytes).as_flattened());
        proof.copy_from_slice(&secret.sign(&self.transcript(RANK, claim)));
        answer
    }

    /// The rank that gave `answer` and the hub's proof for it, if it holds the secret.
    pub(super) fn judge(&self, secret: &Secret, answer: &Answer) -> Option<(usize, Proof)> {
        let (claim, proof) = answer.split_at(size_of::<Proof>());
        let rank = u128::from_le_bytes(*claim.first_chunk()?) as usize;
        let is_right = secret.has_signed(&self.transcript(RANK, claim), proof);
        is_right.then(|| (rank, secret.sign(&self.transcript(HUB, claim))))
    }

    /// Checks what the hub has replied to `answer`.
    pub(super) fn confirm(&self, secret: &Secret, answer: &Answer, proof: &Proof) -> Result<()> {
        if secret.has_signed(&self.transcript(HUB, &answer[..size_of::<Proof>()]), proof) {
            return Ok(());
        }
        let why = format!("rank 0 holds another secret. Give all ranks the same {SECRET}");
        Err(Error::Input(why))
    }

    fn transcript(&self, role: &[u8], claim: &[u8]) -> Vec<u8> {
        [role, self.words().as_flattened(), claim].concat()
    }

    fn words(&self) -> [[u8; 16]; 3] {
        [self.job, self.file, self.nonce].map(u128::to_le_bytes)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_proof_holds_for_one_secret_one_challenge_one_rank_and_one_direction() {
        let [secret, other] = [(); 2].map(|()| Secret::fresh().unwrap());
        let challenge = Challenge { job: 1, file: 2, nonce: 3 };
        let answer = challenge.answer(&secret, 5, 4);
        let (rank, proof) = challenge.judge(&secret, &answer).unwrap();
        assert_eq!((rank, challenge.confirm(&secret, &answer, &proof)), (5, Ok(())));

        assert_eq!(challenge.judge(&other, &answer), None);
        assert_eq!(Challenge { job: 9, ..challenge }.judge(&secret, &answer), None);
        assert_eq!(Challenge { nonce: 9, ..challenge }.judge(&secret, &answer), None);
        let mut renumbered = answer;
        renumbered[0] = 6;
        assert_eq!(challenge.judge(&secret, &renumbered), None);

        assert!(challenge.confirm(&secret, &challenge.answer(&secret, 5, 9), &proof).is_err());
        assert!(challenge.confirm(&secret, &answer, answer.last_chunk().unwrap()).is_err());
    }
}
