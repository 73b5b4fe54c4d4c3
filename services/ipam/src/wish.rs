//! An Allocation's spec, read into what it asks for.

use fairlead_proto::v1::{AllocationSpec, AllocationStatus};
use fairlead_proto::{Code, Error, Result, fields};
use ipnet::IpNet;

use crate::pool::space_name;
use crate::spans::{Family, host_bits};

#[derive(Debug, Default)]
pub struct Wish {
    pub pool: Option<String>,
    /// IPv4 first. Empty leaves the choice to ipam.
    pub cidrs: Vec<IpNet>,
    /// By family. None for the pool's.
    pub host_bits: [Option<u8>; 2],
    /// None for all that the pool has.
    pub family: Option<Family>,
}

impl Wish {
    /// Also rewrites the spec in canonical form.
    pub fn read(spec: &mut AllocationSpec) -> Result<Self> {
        let mut wish = Self::default();
        if !spec.pool.is_empty() {
            fields::name("spec.pool", &spec.pool)?;
            wish.pool = Some(spec.pool.clone());
        }
        fields::choice("spec.family", &mut spec.family, &Family::NAMES)?;
        for (family, given) in Family::BOTH.into_iter().zip([spec.ipv4_host_bits, spec.ipv6_host_bits]) {
            if let Some(bits) = given {
                fields::within(format_args!("spec.{}HostBits", family.field()), bits, 0..=family.width().into())?;
                wish.host_bits[family as usize] = Some(bits as u8);
            }
            if spec.family == Family::NAMES[family as usize] {
                wish.family = Some(family);
            }
        }

        fields::at_most("spec.cidrs", spec.cidrs.len(), Family::BOTH.len())?;
        wish.cidrs = fields::cidrs("spec.cidrs", &mut spec.cidrs)?;
        wish.cidrs.sort();
        if matches!(wish.cidrs[..], [one, other] if Family::of(one) == Family::of(other)) {
            return Err(Error::invalid("spec.cidrs", "takes at most one CIDR of each family"));
        }
        if let Some(cidr) = wish.cidrs.iter().find(|cidr| !wish.fits(**cidr)) {
            return Err(Error::invalid("spec.cidrs", format!("{cidr} is not of the family or size that is asked for")));
        }
        Ok(wish)
    }

    pub fn takes(&self, family: Family) -> bool {
        self.family.is_none_or(|only| only == family)
    }

    fn fits(&self, cidr: IpNet) -> bool {
        let family = Family::of(cidr);
        self.takes(family) && self.host_bits[family as usize].is_none_or(|bits| bits == host_bits(cidr))
    }

    /// Refuses an edited spec that the blocks already held do not satisfy. `space` is the spec's field.
    pub fn check_held(&self, space: &str, status: &AllocationStatus) -> Result<()> {
        let held: Vec<_> = held(status).collect();
        let field = if self.pool.as_ref().is_some_and(|pool| *pool != status.pool) {
            "spec.pool"
        } else if space_name(space) != status.space && !(space.is_empty() && self.pool.is_some()) {
            "spec.space"
        } else if !self.cidrs.is_empty() && self.cidrs != held {
            "spec.cidrs"
        } else if !held.iter().all(|cidr| self.fits(*cidr)) {
            "spec"
        } else {
            return Ok(());
        };
        let AllocationStatus { cidrs, pool, space, .. } = status;
        let source = if pool.is_empty() { String::new() } else { format!(" from pool {pool:?}") };
        let held = format!("{}{source} in space {space:?}", cidrs.join(" and "));
        let message = format!("the allocation already holds {held}: delete it, or use another name");
        Err(Error::new(Code::InvalidArgument, "Immutable", message).at(field))
    }
}

/// The blocks in a stored status.
pub fn held(status: &AllocationStatus) -> impl Iterator<Item = IpNet> {
    status.cidrs.iter().filter_map(|cidr| cidr.parse().ok())
}
