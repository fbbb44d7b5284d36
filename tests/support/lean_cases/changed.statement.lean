import Std.Data.HashMap
theorem honest : 1 + 1 = 2 := sorry

theorem weaker : 1 = 2 := sorry

theorem hypothesis : 1 = 2 := sorry

theorem by_variable : 1 = 2 := sorry

theorem by_notation : False := sorry

theorem by_instance : (2 + 2 : Nat) = 5 := sorry

def one := 1
theorem by_definition : one = 2 := sorry

def inner := 1
def outer := inner + 1
theorem by_deep_definition : outer = 3 := sorry

private def own := 1
theorem by_private : own = 2 := sorry

def isZero : Nat → Bool
  | 0 => true
  | _ => false
theorem by_match : isZero 1 = true := sorry

class Size where n : Nat
instance size : Size := ⟨1⟩
theorem by_own_instance : Size.n = 2 := sorry

theorem by_shadowing : False := sorry

inductive Good : Nat → Prop
  | zero : Good 0
theorem by_new_constructor : Good 1 := sorry

inductive Fine : Nat → Prop
  | it : Fine 0
theorem by_constructor_type : Fine 1 := sorry

inductive Two | a | b
theorem by_constructor_order : Two.rec (motive := fun _ => Nat) 0 1 Two.a = 1 := sorry

structure Box where
  n : Nat
theorem by_field (b : Box) : b.n = 0 := sorry

mutual
inductive A : Prop | mk : B → A
inductive B : Prop | mk : A → B
end
theorem by_mutual : A := sorry

inductive Left | mk
inductive Right | mk
theorem by_merged_types : Left = Right := sorry

inductive Bit | o | i
theorem by_own_recursor : Bit.rec (motive := fun _ => Nat) 0 1 Bit.o = 1 := sorry

opaque sealed : Nat := 1
theorem by_opening : sealed = 1 := sorry

partial def loop (n : Nat) : Nat := loop n
theorem by_partial : loop 0 = 0 := sorry

theorem by_universe.{u} (α : Sort u) (a b : α) : a = b := sorry

theorem by_unused_universe.{u} (α : Sort u) (a b : α) : a = b := sorry

theorem by_merged_universes.{u, v} : Nonempty (Sort u) ∧ Nonempty (Sort v) := sorry

theorem by_importing_less (m : Std.HashMap Nat Nat) : False := sorry

def typed_solution : Nat := sorry
def wrapper := typed_solution + 1
theorem by_wrapper : wrapper = 0 := sorry

def partly (b : Bool) : Nat := if b then 1 else sorry
theorem by_two_fillings : partly false ≠ partly false := sorry

def framed (b : Bool) : Nat := if b then 1 else sorry

theorem by_kind : False := sorry

theorem _underscored : False := sorry
theorem eq_1 : False := sorry

theorem as_definition : True := sorry

theorem by_comment : False := sorry

theorem by_exit : False := sorry
