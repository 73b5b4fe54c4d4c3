//! A pool's selector, read into terms that can be matched and ranked.

use fairlead_proto::labels::{self, Requirement, Selector, Test};
use fairlead_proto::v1::{LabelRequirement, PoolSelector};
use fairlead_proto::{Error, Result, fields};

const OPERATORS: [&str; 6] = ["In", "NotIn", "Exists", "DoesNotExist", "Gt", "Lt"];
const MAX_TERMS: usize = 64;
const MAX_REQUIREMENTS: usize = 64;
const MAX_VALUES: usize = 1024;
const MAX_VALUE_BYTES: usize = 253;

/// Requirements that must all be met.
#[derive(Debug, Default)]
pub struct Term {
    pub selector: Selector,
    /// As Kubernetes would print it, which breaks ties between pools.
    pub text: String,
}

/// The terms that can match. No selector is one term without requirements, which matches everything.
pub fn read(selector: Option<&mut PoolSelector>) -> Result<Vec<Term>> {
    let Some(PoolSelector { terms }) = selector else { return Ok(vec![Term::default()]) };
    if terms.is_empty() {
        return Err(Error::invalid("spec.selector.terms", "needs a term: to match everything, give no selector"));
    }
    fields::at_most("spec.selector.terms", terms.len(), MAX_TERMS)?;
    let mut read = Vec::new();
    for (index, term) in terms.iter_mut().enumerate().filter(|(_, term)| !term.match_expressions.is_empty()) {
        let field = format!("spec.selector.terms[{index}].matchExpressions");
        fields::at_most(&field, term.match_expressions.len(), MAX_REQUIREMENTS)?;
        let given = term.match_expressions.iter_mut().enumerate();
        let requirements = given.map(|(index, it)| requirement(&format!("{field}[{index}]"), it));
        let mut requirements = requirements.collect::<Result<Vec<_>>>()?;
        requirements.sort_by(|one, other| one.key.cmp(&other.key));
        let text = requirements.iter().map(text).collect::<Vec<_>>().join(",");
        read.push(Term { selector: Selector(requirements), text });
    }
    Ok(read)
}

fn requirement(field: &str, given: &mut LabelRequirement) -> Result<Requirement> {
    labels::validate_key(&format!("{field}.key"), &given.key)?;
    fields::choice(format_args!("{field}.operator"), &mut given.operator, &OPERATORS)?;
    let at = format!("{field}.values");
    fields::at_most(&at, given.values.len(), MAX_VALUES)?;
    given.values.iter().try_for_each(|value| fields::at_most(&at, value.len(), MAX_VALUE_BYTES))?;
    let bound = |text: &String| text.parse().map_err(|_| Error::invalid(&at, format!("{text:?} is not an integer")));
    let needs = |what| Err(Error::invalid(&at, format!("{} takes {what}", given.operator)));
    let mut values = given.values.clone();
    values.sort();
    values.dedup();
    let test = match (given.operator.as_str(), given.values.as_slice()) {
        ("In" | "NotIn", []) => return needs("at least one value"),
        ("In", _) => Test::In(values),
        ("NotIn", _) => Test::NotIn(values),
        ("Exists", []) => Test::Exists,
        ("DoesNotExist", []) => Test::DoesNotExist,
        ("Exists" | "DoesNotExist", _) => return needs("no values"),
        ("Gt", [value]) => Test::Gt(bound(value)?),
        ("Lt", [value]) => Test::Lt(bound(value)?),
        ("Gt" | "Lt", _) => return needs("one value"),
        _ => return Err(Error::invalid(format!("{field}.operator"), "is required")),
    };
    Ok(Requirement { key: given.key.clone(), test })
}

fn text(Requirement { key, test }: &Requirement) -> String {
    match test {
        Test::In(values) => format!("{key} in ({})", values.join(",")),
        Test::NotIn(values) => format!("{key} notin ({})", values.join(",")),
        Test::Exists => key.clone(),
        Test::DoesNotExist => format!("!{key}"),
        Test::Gt(bound) => format!("{key}>{bound}"),
        Test::Lt(bound) => format!("{key}<{bound}"),
    }
}
