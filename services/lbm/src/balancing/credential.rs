//! How an agent proves who it is, and that a generation it names is one that it was sent.

use base64::Engine;
use base64::prelude::BASE64_STANDARD_NO_PAD;
use fairlead_proto::internal::Member;
use fairlead_proto::{Code, Error, Kind, Result, fields};
use fairlead_rpc::Caller;
use fairlead_rpc::secrets::Secrets;
use fairlead_store::View;
use ring::digest::{SHA256, digest};
use ring::hmac;

/// What a caller presents: `fla_PROJECT_MACHINE_SECRET`.
#[derive(Clone)]
pub struct Credential {
    pub project: String,
    pub machine: String,
    secret: String,
}

pub fn refusal() -> Error {
    Error::new(Code::Unauthenticated, "BadCredential", "the machine's credential is not, or no longer, valid")
}

pub fn hash(secret: &str) -> Vec<u8> {
    digest(&SHA256, secret.as_bytes()).as_ref().to_vec()
}

impl Credential {
    pub fn of(caller: &Caller) -> Result<Self> {
        let parts: Vec<&str> = caller.token.as_deref().unwrap_or_default().splitn(4, '_').collect();
        let ["fla", project, machine, secret] = parts[..] else { return Err(refusal()) };
        fields::name("", project).and(fields::name("", machine)).map_err(|_| refusal())?;
        Ok(Self { project: project.to_owned(), machine: machine.to_owned(), secret: secret.to_owned() })
    }

    /// The member that it is the present credential of. An enrolment token is nobody's.
    pub fn member<'a>(&self, view: &'a View) -> Option<&'a Member> {
        view.find::<Member>(&self.project, &self.machine).filter(|it| it.status.secret_hash == hash(&self.secret))
    }
}

/// Derives enrolment tokens and seals, so that neither is stored.
#[derive(Clone)]
pub struct Signer(hmac::Key);

impl Signer {
    pub fn of(secrets: &Secrets) -> anyhow::Result<Self> {
        Ok(Self(hmac::Key::new(hmac::HMAC_SHA256, secrets.enrolment_key()?.as_bytes())))
    }

    /// Has no underscore, which separates the parts of a credential.
    fn sign(&self, text: &str) -> String {
        BASE64_STANDARD_NO_PAD.encode(hmac::sign(&self.0, text.as_bytes()))
    }

    fn verify(&self, text: &str, signature: &str) -> bool {
        BASE64_STANDARD_NO_PAD.decode(signature).is_ok_and(|tag| hmac::verify(&self.0, text.as_bytes(), &tag).is_ok())
    }

    pub fn enrolment_token(&self, member: &Member) -> String {
        format!("fla_{}_{}_{}", member.project(), member.name(), self.sign(&format!("enrol {}", member.metadata.uid)))
    }

    /// True only until the member has a credential.
    pub fn enrols(&self, member: &Member, presented: &Credential) -> bool {
        member.status.secret_hash.is_empty()
            && self.verify(&format!("enrol {}", member.metadata.uid), &presented.secret)
    }

    pub fn seal(&self, generation: i64) -> String {
        self.sign(&format!("generation {generation}"))
    }

    pub fn has_sealed(&self, generation: i64, seal: &str) -> bool {
        self.verify(&format!("generation {generation}"), seal)
    }
}
