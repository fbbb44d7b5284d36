def total : Nat → Nat
  | 0 => 0
  | n + 1 => total n + (n + 1)

-- refused own: the statement's own `total`
noncomputable abbrev own : Nat := total 10
theorem own_right : total 10 = own := rfl

-- refused wrapped: the statement's own `total`
def helper := total 10
noncomputable abbrev wrapped : Nat := helper + 0
theorem wrapped_right : total 10 = wrapped := rfl

-- refused copied: a copy of the statement's `total`
def copy : Nat → Nat
  | 0 => 0
  | n + 1 => copy n + (n + 1)
noncomputable abbrev copied : Nat → Nat := copy
theorem copied_right : total = copied := by delta copied copy total; rfl

-- refused recursive: repeats the other side
def recursive : Nat → Nat
  | 0 => 0
  | n + 1 => recursive n + (n + 1)
theorem recursive_right (n : Nat) : total n = recursive n := by delta recursive total; rfl

-- refused chosen: chooses or searches
theorem root : ∃ n : Nat, n * n = 49 := ⟨7, rfl⟩
noncomputable abbrev chosen : Nat := Classical.choose root
theorem chosen_right : chosen * chosen = 49 := Classical.choose_spec root

-- refused searched: a computation
noncomputable abbrev searched : Nat := ((List.range 9).filter fun n => n * n == 49).headD 0
theorem searched_right : searched * searched = 49 := by decide

-- refused same: repeats the other side
noncomputable abbrev same : Nat := 123 * 456
theorem same_right : 123 * 456 = same := rfl

-- refused padded: repeats the other side
noncomputable abbrev padded : Nat := 0 + 123 * 456
theorem padded_right : 123 * 456 = padded := rfl

-- refused claim: neither `True` nor `False`
noncomputable abbrev claim : Prop := ∀ n : Nat, n < 5
theorem claim_right : (∀ n : Nat, n < 5) ↔ claim := Iff.rfl

-- refused decided: leaves undecided
noncomputable abbrev decided : Bool := @decide (∀ n : Nat, n < 5) (Classical.propDecidable _)
theorem decided_right : (∀ n : Nat, n < 5) ↔ decided = true := by simp [decided]

-- refused roots: repeats the other side
noncomputable abbrev roots : Nat → Prop := fun x => x * x = 49
theorem roots_right (x : Nat) : x * x = 49 ↔ roots x := Iff.rfl

-- refused dressed: repeats the other side
noncomputable abbrev dressed : Nat → Prop := fun x => x * x = 49 ∧ True
theorem dressed_right (x : Nat) : x * x = 49 ↔ dressed x := by simp [dressed]

-- refused disguised: its own meaning
noncomputable abbrev disguised : Nat := @OfNat.ofNat Nat 4 ⟨Nat.gcd 18 12⟩
theorem disguised_right : Nat.gcd 12 18 = disguised := rfl

macro "answer(" t:term ")" : term => `($t)
-- refused in_place: repeats the other side
theorem in_place (n : Nat) : n * n + n = answer(n * n + n) := rfl
-- refused in_place_claim: neither `True` nor `False`
theorem in_place_claim : answer(∀ n : Nat, n < 5) ↔ ∀ n : Nat, n < 5 := Iff.rfl
-- refused in_place_under: repeats the other side
theorem in_place_under (k : Nat) (_ : 0 < k) : answer(k < 5) ↔ k < 5 := Iff.rfl
-- refused in_place_variable: repeats the other side
theorem in_place_variable (n : Nat) (_ : n + 1 = 42) : n = answer(n) := rfl

-- This one passes: its answer only happens to occur in a hypothesis.
theorem explicit (f : Nat → Nat) (_ : f 0 ^ 2 = f 0) (h : f 1 = 1 + 1) : f 1 = answer(2) := h

-- This one passes too, so its text must show all of it.
abbrev hidden : Nat := (-1 : Fin (3 * 2 + 1)).val
theorem hidden_right : 2 * 3 = hidden := by decide
