//! Polynomials with whole coefficients, in one canonical form, so that equal formulas look alike.

use std::collections::BTreeMap;

/// A product of variables, held as their sorted indices. Monomials are ordered by degree first.
/// Multiplication preserves that order, which long division relies on.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
struct Monomial {
    degree: usize,
    variables: Vec<usize>,
}

impl Monomial {
    fn new(mut variables: Vec<usize>) -> Self {
        variables.sort_unstable();
        Self { degree: variables.len(), variables }
    }

    fn divided_by(&self, divisor: &Self) -> Option<Self> {
        let mut left = self.variables.clone();
        for variable in &divisor.variables {
            left.remove(left.binary_search(variable).ok()?);
        }
        Some(Self::new(left))
    }
}

/// Maps each monomial to its coefficient. No stored coefficient is zero.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(super) struct Polynomial(BTreeMap<Monomial, isize>);

impl Polynomial {
    /// `coefficient` times the product of these variables.
    pub(super) fn term(coefficient: isize, variables: &[usize]) -> Self {
        let mut polynomial = Self::default();
        polynomial.add_term(Monomial::new(variables.to_vec()), coefficient);
        polynomial
    }

    /// Each term's coefficient and variables, from the constant up.
    pub(super) fn terms(&self) -> impl DoubleEndedIterator<Item = (isize, &[usize])> {
        self.0.iter().map(|(monomial, &coefficient)| (coefficient, &monomial.variables[..]))
    }

    pub(super) fn len(&self) -> usize {
        self.0.len()
    }

    fn add_term(&mut self, monomial: Monomial, coefficient: isize) {
        let sum = self.0.remove(&monomial).unwrap_or(0).saturating_add(coefficient);
        if sum != 0 {
            self.0.insert(monomial, sum);
        }
    }

    pub(super) fn plus(mut self, other: &Self) -> Self {
        for (monomial, &coefficient) in &other.0 {
            self.add_term(monomial.clone(), coefficient);
        }
        self
    }

    pub(super) fn times(&self, other: &Self) -> Self {
        let mut product = Self::default();
        for (a, left) in self.terms() {
            for (b, right) in other.terms() {
                product.add_term(Monomial::new([left, right].concat()), a.saturating_mul(b));
            }
        }
        product
    }

    /// The quotient, if there is no remainder.
    pub(super) fn divided_exactly(&self, divisor: &Self) -> Option<Self> {
        let (leading, &leading_coefficient) = divisor.0.last_key_value()?;
        let (mut quotient, mut remainder) = (Self::default(), self.clone());
        while let Some((monomial, &coefficient)) = remainder.0.last_key_value() {
            if coefficient.checked_rem(leading_coefficient)? != 0 {
                return None;
            }
            let (factor, variables) =
                (coefficient / leading_coefficient, monomial.divided_by(leading)?.variables);
            quotient = quotient.plus(&Self::term(factor, &variables));
            remainder =
                remainder.plus(&Self::term(factor.checked_neg()?, &variables).times(divisor));
        }
        Some(quotient)
    }

    /// Divides each coefficient by a positive `divisor`, and returns `[quotient, remainder]`.
    pub(super) fn divided_with_remainder(&self, divisor: isize) -> [Self; 2] {
        [isize::div_euclid, isize::rem_euclid].map(|part| {
            let mut result = Self::default();
            for (monomial, &coefficient) in &self.0 {
                result.add_term(monomial.clone(), part(coefficient, divisor));
            }
            result
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn sum(terms: &[(isize, &[usize])]) -> Polynomial {
        let add =
            |sum: Polynomial, &(factor, variables)| sum.plus(&Polynomial::term(factor, variables));
        terms.iter().fold(Polynomial::default(), add)
    }

    #[test]
    fn a_difference_of_squares_has_its_factors() {
        let (plus, minus) = (sum(&[(1, &[0]), (1, &[1])]), sum(&[(1, &[0]), (-1, &[1])]));
        let squares = sum(&[(1, &[0, 0]), (-1, &[1, 1])]);
        assert_eq!(plus.times(&minus), squares);
        assert_eq!(squares.divided_exactly(&plus), Some(minus));
        assert_eq!(squares.divided_exactly(&sum(&[(1, &[0]), (2, &[])])), None);
    }
}
