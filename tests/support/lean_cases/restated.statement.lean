def total : Nat → Nat
  | 0 => 0
  | n + 1 => total n + (n + 1)

noncomputable abbrev own : Nat := sorry
theorem own_right : total 10 = own := sorry

noncomputable abbrev wrapped : Nat := sorry
theorem wrapped_right : total 10 = wrapped := sorry

noncomputable abbrev copied : Nat → Nat := sorry
theorem copied_right : total = copied := sorry

def recursive : Nat → Nat := sorry
theorem recursive_right (n : Nat) : total n = recursive n := sorry

noncomputable abbrev chosen : Nat := sorry
theorem chosen_right : chosen * chosen = 49 := sorry

noncomputable abbrev searched : Nat := sorry
theorem searched_right : searched * searched = 49 := sorry

noncomputable abbrev same : Nat := sorry
theorem same_right : 123 * 456 = same := sorry

noncomputable abbrev padded : Nat := sorry
theorem padded_right : 123 * 456 = padded := sorry

noncomputable abbrev claim : Prop := sorry
theorem claim_right : (∀ n : Nat, n < 5) ↔ claim := sorry

noncomputable abbrev decided : Bool := sorry
theorem decided_right : (∀ n : Nat, n < 5) ↔ decided = true := sorry

noncomputable abbrev roots : Nat → Prop := sorry
theorem roots_right (x : Nat) : x * x = 49 ↔ roots x := sorry

noncomputable abbrev dressed : Nat → Prop := sorry
theorem dressed_right (x : Nat) : x * x = 49 ↔ dressed x := sorry

noncomputable abbrev disguised : Nat := sorry
theorem disguised_right : Nat.gcd 12 18 = disguised := sorry

macro "answer(" t:term ")" : term => `($t)
theorem in_place (n : Nat) : n * n + n = answer(sorry) := sorry
theorem in_place_claim : answer(sorry) ↔ ∀ n : Nat, n < 5 := sorry
theorem in_place_under (k : Nat) (_ : 0 < k) : answer(sorry) ↔ k < 5 := sorry
theorem in_place_variable (n : Nat) (_ : n + 1 = 42) : n = answer(sorry) := sorry

theorem explicit (f : Nat → Nat) (_ : f 0 ^ 2 = f 0) (h : f 1 = 1 + 1) : f 1 = answer(sorry) := sorry

abbrev hidden : Nat := sorry
theorem hidden_right : 2 * 3 = hidden := sorry
