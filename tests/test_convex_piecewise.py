import itertools

from convex_cases import check, design, each_case


@each_case("epsilon", "quantile", "hinge")
def test_piecewise_linear_losses_match_cvxpy(case):
    check(case)


def test_every_pair_of_factors_meets_in_the_default_design():
    def pairs(cases):
        return {pair for case in cases for pair in itertools.combinations(case, 2)}

    assert pairs(design(exhaustive=False)) == pairs(design(exhaustive=True))
